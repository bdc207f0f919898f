import sys
import types

import pytest

from fkat_core import Run, SettingsError
from fkat_dpsync._groups import group_of

# Each rank's data-parallel group, as `initialize_model_parallel` of megatron-core 0.16.1 makes them on 4 gloo ranks.
MEGATRON = {
    "tensor parallel 2": [[0, 2], [1, 3], [0, 2], [1, 3]],
    "context parallel 2": [[0, 2], [1, 3], [0, 2], [1, 3]],
    "pipeline parallel 2": [[0, 1], [0, 1], [2, 3], [2, 3]],
}


@pytest.mark.parametrize("strategy", ["megatron", "auto"])
@pytest.mark.parametrize("layout", MEGATRON)
def test_ranks_share_a_number_only_within_a_megatron_group(monkeypatch, layout, strategy):
    package, core, state = (types.ModuleType(f"megatron{part}") for part in ("", ".core", ".core.parallel_state"))
    for module in (package, core, state):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    state.is_initialized = lambda: True
    numbers = []
    for rank, group in enumerate(MEGATRON[layout]):
        state.get_data_parallel_src_rank = lambda group=group: group[0]
        numbers.append(group_of(strategy, None, rank))
    assert [[rank for rank in range(4) if numbers[rank] == number] for number in numbers] == MEGATRON[layout]


def test_groups_of_a_given_size(monkeypatch):
    assert [group_of("distributed", 2, rank) for rank in range(4)] == [0, 0, 1, 1]
    assert group_of("auto", None, 3) == 0
    monkeypatch.setenv("RANK", "5")
    assert group_of("env", 2, 0) == 2


@pytest.mark.parametrize("name", ["Strategy", "instance", "function"])
def test_a_strategy_of_your_own(tmp_path, monkeypatch, name):
    source = "class Strategy:\n  def dp_group_info(self): return 3, 1\ninstance = Strategy()\ndef function(): return 3"
    (tmp_path / "own_groups.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert group_of(f"own_groups.{name}", None, 0) == 3


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"groups": "megatorn"}, "Choose from auto"), ({"groups": "megatron", "size": 2}, "size has no meaning")],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(SettingsError, match=complaint), Run(plugins="dpsync", dpsync=options):
        pass
