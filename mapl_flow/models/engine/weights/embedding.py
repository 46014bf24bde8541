"""A frozen sentence encoder: the mean of a local model's last layer over a text's tokens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from mapl_flow.core.errors import InputError
from mapl_flow.models.engine.weights.loading import from_pretrained

# all-MiniLM was trained on 128 tokens. A longer text keeps its end too, where an answer concludes.
_HEAD, _TAIL = 96, 32


class SentenceModel:
    """It runs on the CPU, a text at a time, so that a vector never depends on what shared its batch."""

    def __init__(self, name: str) -> None:
        try:
            self._tokenizer = from_pretrained("AutoTokenizer", name)
            self._model = from_pretrained("AutoModel", name, dtype=torch.float32, use_safetensors=True).eval()
        except InputError as error:
            reason = str(error.__cause__).strip().partition("\n")[0]
            raise InputError(
                f'Cannot load the encoder "local/{name}": {reason} Give a sentence encoder\'s folder or '
                'Hugging Face id after local/, or "words", which needs no download.'
            ) from error
        self.width: int = self._model.config.hidden_size
        # Each thread that uses torch gets its own pool of OpenMP threads.
        self._thread = ThreadPoolExecutor(1, "mapl-flow-encoder")

    def __call__(self, text: str) -> NDArray[np.float32]:
        return self._thread.submit(self._embed, text).result()

    @torch.no_grad()
    def _embed(self, text: str) -> NDArray[np.float32]:
        ids = self._tokenizer.encode(text.encode(errors="replace").decode(), verbose=False)
        if not ids:
            return np.zeros(self.width, np.float32)
        kept = ids if len(ids) <= _HEAD + _TAIL else ids[:_HEAD] + ids[-_TAIL:]
        vector: NDArray[np.float32] = self._model(torch.tensor([kept])).last_hidden_state[0].mean(0).numpy()
        return vector
