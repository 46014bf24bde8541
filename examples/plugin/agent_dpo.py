"""A trainer plugin. After `pip install .` here: mapl-flow train agent-dpo TEAM --beta 0.2"""

from tempfile import TemporaryDirectory

from mapl_flow import Artifact, InputError, Trainer, Training


class AgentDPO(Trainer):
    """DPO for one agent alone, on TRL's DPOTrainer."""

    learns_from = "pairs"

    agent: str
    """The agent to train."""
    beta: float = 0.1
    """How sharply the loss turns on a pair's margin."""
    steps: int = 20
    """Batches of 4 pairs."""

    def fit(self, training: Training) -> dict[str, Artifact]:
        from peft import LoraConfig
        from trl import DPOConfig, DPOTrainer

        agent = training.team.agents.get(self.agent)
        if not agent or not agent.trainable or training.team.version:
            raise InputError("agent-dpo trains one of the team's local agents, and starts --from base.")
        with TemporaryDirectory() as scratch:
            trainer = DPOTrainer(
                agent.model.removeprefix("local/"),
                train_dataset=training.dataset("dpo", agent.name),
                peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
                args=DPOConfig(
                    scratch,
                    beta=self.beta,
                    max_steps=self.steps,
                    seed=self.seed,
                    per_device_train_batch_size=4,
                    learning_rate=2e-4,
                    max_length=None,
                    logging_steps=1,
                    bf16=False,
                    report_to="none",
                ),
            )
            trainer.train()
        for entry in trainer.state.log_history:
            if "loss" in entry:
                training.report(entry["step"], {"loss": entry["loss"]})
        folder = training.folder / agent.name
        trainer.model.save_pretrained(folder, save_embedding_layers=False)
        return {agent.name: Artifact("adapter", folder)}
