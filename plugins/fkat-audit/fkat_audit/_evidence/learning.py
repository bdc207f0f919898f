"""Which modules learn in each audit, and which of them do so in eval mode."""

from fkat_audit._evidence.modes import EvalPart
from fkat_audit._evidence.snapshot import Snapshot
from fkat_audit._facts import LearningInEval
from fkat_audit._notebook import Notebook
from fkat_torch.copies import digest

_MAX_KEPT = 200


class LearningModules:
    """Follows whose weights change during an audit, and records the parts that were in eval mode meanwhile."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._trained_before: set[int] = set()  # modules whose weights changed in train mode, in an earlier audit
        self._weights: dict[int, int] = {}
        self._with_gradient: set[int] = set()
        self._learning: set[int] = set()
        self._has_seen_all = True
        self._in_eval: list[LearningInEval] = []

    def see(self, snapshot: Snapshot) -> None:
        self._has_seen_all = snapshot.is_whole
        for parameter in snapshot.parameters:
            now = digest([parameter.weights])
            if parameter.gradient_stamp:
                self._with_gradient.add(parameter.key)
            # A moving average changes too, but it has no gradient.
            has_changed = self._weights.setdefault(parameter.key, now) != now
            if has_changed and parameter.key in self._with_gradient and parameter.module:
                self._learning.add(parameter.module)

    def end_audit(self, parts: list[EvalPart], in_training: set[int], step: int) -> None:
        """Record the `parts` that learnt in eval mode during the audit that began at `step`.

        `in_training` has the ids of the modules that were in train mode.
        """
        # Where some parameters were left out, any module in train mode may be learning.
        may_learn = self._learning if self._has_seen_all else in_training
        is_everything = may_learn.isdisjoint(in_training)
        for part in parts:
            if part.owners & self._learning:
                self._note_if_new(self._describe(part, step, is_everything))
        self._trained_before |= self._learning & in_training
        self._learning = set()
        self._with_gradient = set()
        self._weights = {}

    def _describe(self, part: EvalPart, step: int, is_everything: bool) -> LearningInEval:
        return LearningInEval(
            name=part.name,
            step=step,
            dropouts=part.dropouts,
            batch_norms=part.batch_norms,
            follows_trained=sorted(part.follows_trained),
            has_no_statistics=part.has_no_statistics,
            learnt_in_train_mode=bool(part.owners & self._trained_before),
            is_all_that_learns=is_everything,
            is_from_pretrained=part.origin is not None and part.origin.in_from_pretrained,
            is_left_by_evaluation=part.is_left_by_evaluation,
            line=self._notebook.line(part.origin.frame if part.origin else None),
            is_set_by_a_statement=part.origin is not None and part.origin.is_a_statement,
            is_set_late=part.origin is not None and part.origin.follows_preparation,
        )

    def _note_if_new(self, seen: LearningInEval) -> None:
        is_known = any(known._replace(step=seen.step) == seen for known in self._in_eval)
        if not is_known and len(self._in_eval) < _MAX_KEPT:
            self._in_eval = [*self._in_eval, seen]
            self._notebook.note(learning_in_eval=self._in_eval)
