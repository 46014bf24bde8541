"""Every chat template that TRL ships, held to the table in docs/open-models.md."""

import json
import re
from copy import deepcopy
from fnmatch import fnmatch
from functools import cache, lru_cache
from pathlib import Path

import pytest
from jinja2 import Environment
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from mapl_flow.models.engine.chat import ChatFormat
from mapl_flow.models.engine.turns.reading import read
from mapl_flow.models.engine.turns.template import UnwritableError, plain
from mapl_flow.runtime.replies import tool_call
from tiny_models import PUBLISHED, published_template

PAGE = Path(__file__).parents[2] / "docs" / "open-models.md"
# By the start of a template's name, the tokens that its models stop at. The first is the tokenizer's.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    ("gemma4", "diffusion_gemma"): ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</s>", "</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    ("llava", "mistral"): ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    ("phi3", "phi4_mini"): ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
KINDS = {"sku": "string", "note": "string", "count": "integer", "urgent": "boolean", "sizes": "array"}
PARAMETERS = {"type": "object", "properties": {k: {"type": v, "description": k} for k, v in KINDS.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": PARAMETERS}}
    for name, text in [("stock", "How many are left."), ("put-back", "Return one.")]
]
CALLS = [
    ("stock", {"sku": "75001", "note": '  é, "x" (y)\n', "count": 2, "urgent": False, "sizes": [1, 2]}),
    ("put-back", {"sku": "B8"}),
]
ASKED = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Any A7 left?"}]
ANSWER = "Four, print(x) says.\n\nÇa va?"


@pytest.fixture(autouse=True)
def _each_template_is_parsed_once(monkeypatch):
    """Transformers has Jinja parse each twice. The optimizer would edit the shared tree."""
    monkeypatch.setattr(Environment, "_parse", lru_cache(maxsize=1)(Environment._parse))
    monkeypatch.setattr("jinja2.compiler.Optimizer", lambda _: None)


@cache
def chat_of(name):
    source = published_template(name)
    stops = next(stops for start, stops in STOPS.items() if name.startswith(start))
    # As in real vocabularies, two newlines are one token, so a prompt is not always a prefix of its turn.
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", *stops, *re.findall(r"<[|｜][\w▁]+[|｜]>", source)])  # noqa: RUF001
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=stops[0])
    tokenizer.chat_template = source
    return ChatFormat(name, config(), tokenizer, [core.token_to_id(stop) for stop in stops])


@cache
def config():
    return LlamaConfig(eos_token_id=None)


def answer(text="", reasoning="", calls=()):
    made = [tool_call(f"call_{i}", *call) for i, call in enumerate(calls)]
    return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": made}


def taught(name, said, messages=ASKED, tools=(), finished=True, **options):
    """The prompt and the completion as text, and the completion as it is read back."""
    chat = chat_of(name)
    prompt, completion = chat.encode_turn(messages, said, tools, options, finished=finished)
    stops = [i for i, token in enumerate(completion) if token in chat.stop_ids]
    assert stops == [len(completion) - 1] * finished
    text, fields = chat.opening(prompt) + chat.decode(completion), chat.template((), tools).fields
    got = read(text, fields, tools, finished=finished)
    return *map(chat._tokenizer.decode, (prompt, completion)), (got.reasoning or "", got.output, got.calls)


def conforms(name, said, messages=ASKED, tools=(), **options):
    """The prompt and the completion, if the answer is read back equal. Its reasoning may be left out."""
    prompt, completion, got = taught(name, said, messages, tools, **options)
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in said["tool_calls"]]
    thought = said["reasoning_content"] * (said["reasoning_content"] in completion)
    drops_text = calls and name in ("llama3_1", "llama3_2", "gptoss", "muse_glimmer", "muse_glimmer_v2")
    assert got == (thought, "" if drops_text else said["content"], calls), completion
    assert "Be brief." in prompt and "Any A7 left?" in prompt
    assert ("How many are left." in prompt) == bool(tools)
    # Where the template's own whole chat goes on from the prompt, it is the judge.
    template = chat_of(name).template(messages, tools)
    whole = template.render([*map(plain, [*messages, said])], tools, options, tokenize=False)
    if whole.startswith(prompt) and thought in whole.removeprefix(prompt):
        own = whole.removeprefix(prompt)
        assert own.startswith(completion) or completion.removeprefix(own) in template.stops
    return prompt, completion


def abilities(name):
    thinking = {"enable_thinking": True, "thinking": True}
    conforms(name, answer(ANSWER))
    _, reasoned = conforms(name, answer(ANSWER, "Count them."), **thinking)
    prompt, _ = conforms(name, answer(calls=CALLS[:1]), tools=TOOLS)
    try:
        conforms(name, answer(calls=CALLS), tools=TOOLS)
    except UnwritableError:
        parallel = "refused"
    else:
        parallel = "yes"
    step = answer("One moment.", "Check the shelf.", CALLS[:1])
    conforms(name, step, tools=TOOLS, **thinking)
    loop = [*ASKED, step, {"role": "tool", "tool_call_id": "call_0", "content": "4 boxes"}]
    looped, _ = conforms(name, answer(ANSWER, "It says four."), loop, TOOLS, **thinking)
    assert "75001" in looped and "4 boxes" in looped
    return [
        "yes" if "Count them." in reasoned else "no",
        "as text" if "To call one, write" in prompt else "own form",
        parallel,
        "with reasoning" if "Check the shelf." in looped else "yes",
    ]


@cache
def table():
    rows = re.findall(r"^\|[^|]+\| (`.+?`) \| yes \|(.+)\|$", PAGE.read_text(), re.MULTILINE)
    return {
        pattern: [cell.strip() for cell in cells.split("|")]
        for patterns, cells in rows
        for pattern in re.findall("`(.+?)`", patterns)
    }


# The others are TRL's own edits of these, which no model comes with.
NAMES = sorted(file.stem for file in PUBLISHED.glob("*.jinja") if not file.stem.endswith("_training"))


@pytest.mark.parametrize("name", NAMES)
def test_a_template_is_trained_and_read_back_as_the_table_says(name):
    assert [cells for pattern, cells in table().items() if fnmatch(name, pattern)] == [abilities(name)]


def test_the_table_names_only_templates_that_were_tried():
    assert all(any(fnmatch(name, pattern) for name in NAMES) for pattern in table())
    assert f"the {len(NAMES)} templates" in PAGE.read_text()


CALL = answer(calls=CALLS[1:])
TAGGED = '<tool_call>{"name": "put-back", "arguments": {"sku": "B8"}}</tool_call>'
IN_XML = "<tool_call>\n<function=put-back>\n<parameter=sku>\nB8\n</parameter>\n</function>\n</tool_call>"
IN_GLM = "<tool_call>put-back<arg_key>sku</arg_key><arg_value>B8</arg_value></tool_call>"


@pytest.mark.parametrize(
    ("name", "said", "completion"),
    [
        ("qwen3_5_think", CALL, f"\n</think>\n\n{IN_XML}<|im_end|>"),
        ("qwen3_5_nothink", answer("Four", "Hm."), "Four<|im_end|>"),
        ("qwen3_thinking_2507", answer("Four"), "\n</think>\n\nFour<|im_end|>"),
        ("deepseek_r1_distill", answer("Four", "Hm."), f"Hm.\n</think>\n\nFour{STOPS['deepseek'][0]}"),
        ("olmo3_think", answer("", "Hm.", CALLS[1:]), f"Hm.\n</think>\n\n{TAGGED}<|endoftext|>"),
        ("olmo3_think", answer("Four"), "\n</think>\n\nFour<|endoftext|>"),
        ("glm4_7", CALL, f"</think>{IN_GLM}<|observation|>"),
        ("glm4_7", answer("Four"), "</think>Four<|user|>"),
        ("nemotron_3_nano", answer("Four"), "\n</think>\nFour<|im_end|>"),
        ("lfm2_2_5_v3", answer("Four"), "</think>Four<|im_end|>"),
        ("gemma4", answer("Four", "Hm."), "<|channel>thought\nHm.\n<channel|>Four<turn|>"),
        ("gemma4_v10", answer("Four", "Hm."), "Four<turn|>"),
        ("laguna", answer("Four", "Hm."), "\nFour\n</assistant>"),
    ],
)
def test_where_the_prompt_does_not_start_the_past_turn_the_target_is_what_follows_the_prompt(
    name, said, completion
):
    chat = chat_of(name)
    prompt = chat._tokenizer.decode(chat.encode_prompt(ASKED, TOOLS))
    assert taught(name, said, tools=TOOLS)[:2] == (prompt, completion)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss", "gemma4_v5", "mistral_large_4"])
def test_what_was_cut_off_is_not_taught_as_ended_nor_read_as_the_answer(name):
    _, completion, got = taught(name, answer("", "Hm, so"), finished=False)
    assert completion.endswith("Hm, so") and got == ("Hm, so", "", [])
    _, completion, got = taught(name, answer("Fo", "Hm."), finished=False)
    assert completion.endswith("Fo") and got == ("Hm.", "Fo", [])


def test_an_answer_may_quote_the_templates_tags():
    text = "Write </think> and then <|im_end|> to end."
    assert taught("qwen3", answer(text, "Hm."))[2] == ("Hm.", text, [])


@pytest.mark.parametrize(
    "name", ["qwen3_5_think", "gptoss", "gemma", "gemma3", "mistral_v3", "deepseekv3_v3"]
)
def test_every_instruction_reaches_the_prompt_wherever_it_stands(name):
    roles = ["system", "developer", "user", "assistant", "developer", "user"]
    prompt, *_ = taught(name, answer("Four"), [{"role": r, "content": f"#{i}#"} for i, r in enumerate(roles)])
    assert sorted(re.findall(r"#(\d)#", prompt)) == list("012345")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", '<|channel|>commentary to=functions.put-back <|constrain|>json<|message|>{"sku": "B8"}'),
        ("llama3_1", '<|python_tag|>{"name": "put-back", "parameters": {"sku": "B8"}}'),
        ("qwen3_coder", TAGGED),
    ],
)
def test_a_call_is_read_in_the_other_forms_that_a_model_writes(name, text):
    got = read(text, chat_of(name).template((), TOOLS).fields, TOOLS, finished=True)
    assert (got.output, got.calls) == ("", CALLS[1:])


@pytest.mark.parametrize(
    ("text", "tools", "calls"),
    [
        ("final <|constrain|>json<|message|>{}", (), []),
        ("final <|constrain|>json<|message|>{}", TOOLS, []),
        ("commentary<|message|>{}<|end|><|start|>assistant to=functions.f<|message|>{}", TOOLS, [("f", {})]),
    ],
)
def test_gpt_oss_may_name_its_answers_format_or_speak_before_a_call(text, tools, calls):
    text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>{text}"
    got = read(text, chat_of("gptoss").template((), tools).fields, tools, finished=True)
    assert (got.reasoning, got.output, got.calls) == ("Hm.", "{}", calls)


@pytest.mark.parametrize(
    ("text", "finished", "calls"),
    [
        (IN_XML.partition("</function>")[0], False, []),
        ('<tool_call>{"name": oops}</tool_call>', True, []),
        (f"{IN_XML}And so", False, CALLS[1:]),
    ],
)
def test_a_call_that_is_cut_off_or_broken_stays_text(text, finished, calls):
    got = read(text, chat_of("qwen3_coder").template((), TOOLS).fields, TOOLS, finished=finished)
    assert (got.output, got.calls) == ("And so" if calls else text, calls)


def test_a_template_that_was_edited_keeps_its_form_and_a_stop_token_that_the_config_lacks():
    tokenizer = deepcopy(chat_of("llama3_1")._tokenizer)
    tokenizer.chat_template += "{# edited #}"
    tokenizer.eos_token = "<s>"
    chat = ChatFormat("edited", config(), tokenizer)
    _, completion = chat.encode_turn(ASKED, CALL, TOOLS, finished=True)
    assert tokenizer.decode(completion) == '{"name": "put-back", "parameters": {"sku": "B8"}}<|eot_id|>'
    assert completion[-1] in chat.stop_ids
