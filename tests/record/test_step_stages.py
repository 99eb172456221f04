"""Every transition between the stages of an open step."""

import pytest

from gradcapture.record.job.states import StepStage

# A stage, and what it becomes after a forward pass, a backward pass and an update.
TRANSITIONS = [
    ("BEGUN", "FORWARD", "BACKWARD", "UPDATED_WITHOUT_BACKWARD"),
    ("FORWARD", "FORWARD", "BACKWARD", "UPDATED_WITHOUT_BACKWARD"),
    ("BACKWARD", "BACKWARD", "BACKWARD", "UPDATED"),
    ("UPDATED_WITHOUT_BACKWARD", "UPDATED_WITHOUT_BACKWARD", "UPDATED", "UPDATED_WITHOUT_BACKWARD"),
    ("UPDATED", "UPDATED", "UPDATED", "UPDATED"),
]


@pytest.mark.parametrize("stage", StepStage)
def test_each_event_leads_to_the_stage_in_the_table(stage):
    following = [stage.after_forward(), stage.after_backward(), stage.after_update()]
    assert (stage.name, *[each.name for each in following]) in TRANSITIONS
