"""All that one step hands to the next, and so all that a checkpoint holds."""

from dataclasses import dataclass
from pathlib import Path

from burnish.runs.formats import read_stamped, stamped
from burnish.types import Learner, PendingSave

_CRITIC, _LOOP = "critic", "loop.json"


@dataclass
class TrainState:
    policy: Learner
    critic: Learner | None = None
    kl_coef: float = 0.0
    refills: int = 0
    """How many more rounds than one a step dynamic sampling has asked, which moves the data on."""

    def save(self, folder: Path) -> PendingSave | None:
        writing = [self.policy.save(folder)]
        if self.critic:
            (folder / _CRITIC).mkdir()
            writing.append(self.critic.save(folder / _CRITIC))
        fields = {"kl_coef": self.kl_coef, "refills": self.refills}
        (folder / _LOOP).write_text(stamped(fields), encoding="utf-8")

        def finish() -> None:
            for wait in filter(None, writing):
                wait()

        return finish if any(writing) else None

    def restore(self, folder: Path) -> None:
        self.policy.restore(folder)
        if self.critic:
            self.critic.restore(folder / _CRITIC)
        if (folder / _LOOP).exists():  # a checkpoint of plain GRPO need not have it
            fields = read_stamped(folder / _LOOP)
            self.kl_coef, self.refills = float(fields["kl_coef"]), int(fields["refills"])

    def export(self, folder: Path) -> None:
        self.policy.export(folder)
