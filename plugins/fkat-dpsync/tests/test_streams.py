"""From torch 2.10 to 2.12, a weak reference to a CUDA event that has been freed points at freed memory."""

import weakref

import torch

from fkat_core.testing import FakeRun
from fkat_device.testing import SimulatedDevice
from fkat_dpsync._marks import Marks
from fkat_dpsync._streams import Streams


def test_an_event_on_a_collectives_stream_is_followed_with_no_reference_to_it(tmp_path):
    with SimulatedDevice(), FakeRun(tmp_path) as run:
        marks, streams, phases = Marks(run.driver), Streams(torch.device("cuda", 0)), []
        marks.begin = lambda: phases.append("wait")
        with marks.undo:
            streams.mark(marks)
            with torch.cuda.stream(torch.cuda.Stream()):
                streams.note_collective()
                event = torch.cuda.current_stream().record_event()
            event.wait()
            assert (phases, weakref.getweakrefcount(event)) == (["wait"], 0)
            held = weakref.ref(event)
            del event
            assert held() is None
