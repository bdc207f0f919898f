"""Weights that are trained while the dropout or batch norm among them stays in eval mode.

That is often meant, as for a pretrained encoder. So there must be a sign that it is not.
"""

from fkat_audit._evidence.census import Census
from fkat_audit._evidence.modes import EvalPart
from fkat_audit._evidence.samples import digest
from fkat_audit._report import Report, counted, listed
from fkat_core import Finding


class WrongMode:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._trained_before: set[int] = set()  # modules whose weights changed in train mode, in an earlier audit
        self._weights: dict[int, int] = {}
        self._with_gradient: set[int] = set()
        self._learning: set[int] = set()
        self._has_seen_all = True

    def see(self, census: Census) -> None:
        self._has_seen_all = census.is_whole
        for parameter in census.parameters:
            now = digest([parameter.weights])
            if parameter.gradient_stamp:
                self._with_gradient.add(parameter.key)
            # A moving average changes too, but it has no gradient.
            has_learnt = self._weights.setdefault(parameter.key, now) != now and parameter.key in self._with_gradient
            if has_learnt and parameter.module:
                self._learning.add(parameter.module)

    def judge(self, parts: list[EvalPart], in_training: set[int], step: int) -> None:
        """At the end of each audit, which began at `step`."""
        learning = self._learning
        self._learning, self._with_gradient, self._weights = set(), set(), {}
        is_everything = learning.isdisjoint(in_training) if self._has_seen_all else not in_training
        for part in parts:
            if part.owners & learning:
                self._judge(part, step, is_everything)
        self._trained_before |= learning & in_training

    def _judge(self, part: EvalPart, step: int, is_everything: bool) -> None:
        is_loaded = part.origin is not None and part.origin.in_from_pretrained
        if part.owners & self._trained_before:
            dropouts, norms = part.dropouts, part.batch_norms
            advice = "It was trained in train mode before. Call .train() on it again after each evaluation."
        elif is_everything or is_loaded:
            dropouts = [name for name in part.dropouts if name in part.follows_trained]
            # Statistics that came with the weights are often kept on purpose.
            is_meant = not (part.has_no_statistics or is_loaded)
            norms = [name for name in part.batch_norms if name in part.follows_trained and not is_meant]
            advice = (
                "from_pretrained returns the model in eval mode. Call .train() on it before training."
                if is_loaded
                else "Call .train() on it before training, and again after each evaluation. If dropout is not "
                "wanted, set its probability to 0."
            )
        else:
            return
        effects = [counted(len(dropouts), "dropout layer", "does nothing", "do nothing")] * bool(dropouts)
        effects += [counted(len(norms), "batch norm layer", "keeps", "keep") + " old statistics"] * bool(norms)
        if effects:
            finding = Finding(
                "wrong_mode",
                f"At step {step:,}, {part.name} is trained in eval mode: {' and '.join(effects)}.",
                step=step,
                advice=advice,
                evidence=f"Its weights changed while {listed([*dropouts, *norms], 10)} stayed in eval mode.",
                key=f"mode of {part.name}",
            )
            self._report(finding, part.origin.frame if part.origin else None)
