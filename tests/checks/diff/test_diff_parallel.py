"""`diff` of real multi-process jobs against one process. Settings are the defaults unless a name has a suffix."""

import json
from pathlib import Path

import pytest
from launching import cli, python, torchrun

import gradcapture

HERE = Path(__file__).parent
LANGUAGE = {
    f"{module}.{kind}" for module in ("query", "key", "fused", "norm", "head") for kind in ("weight", "bias")
} | {"embed.weight"}

HEALTHY = [
    *("plain:ddp_micro", "plain:ddp_micro_interleaved", "plain:ddp_strided", "plain:ddp_uneven_tokens"),
    *("plain:manual", "plain:fsdp1", "plain:four", "padded:ddp_tokens", "padded:fsdp1_orig_tokens+tensors", "bf16:ddp"),
    *("megatron:healthy", "megatron:healthy_marked", "stages:healthy", "stages:whole_copies"),
    *("demo:ddp", "demo:fsdp", "demo:tp", "demo:pp", "demo:fsdp_tp", "experts:moe"),
]
SCALED = {
    "plain:manual_sum": (2, "2.00, the world size", "# the sync"),
    "bf16:manual_sum": (2, "2.00, the world size", "# the sync"),
    "plain:ddp_twice": (0.5, "0.50, one over the world size", ".backward()"),
    "plain:four_undivided": (4, "4.00, the number of micro-batches", "cross_entropy"),
    "plain:fsdp2_micro_undivided": (2, "2.00, the number of micro-batches", "cross_entropy"),
}
MEANS_OF_MEANS = ["padded:ddp", "padded:four", "plain:fsdp1_uneven"]
LAYOUTS = {
    # The Function, the parameters upstream of the fault, the first marker, and the faulty line.
    "rows": ("RowLinear", ("down", "up", "first"), "gathered", "# joined along the batch"),
    "reshape": ("GatherSequence", ("first",), "sequence.grad", "# cut along the batch"),
    "neighbour": ("GatherSequence", ("first",), "sequence.grad", "# another rank's slice"),
}
OTHERS = [
    *(f"megatron:{fault}{form}" for fault in LAYOUTS for form in ("", "_marked", "+ops")),
    *("plain:ddp_relu", "plain:ddp_relu_seed", "plain:ddp_data", "plain:ddp_labels", "dropout:ddp", "plain:ddp_late"),
    *("plain:manual_forgets", "plain:ddp_frozen", "sgd:ddp_clip", "stages:undivided", "padded:ddp+tensors"),
    *("plain:ddp", "plain:ddp_lone"),
]


def reference_of(name):
    family, suffix = name.partition(":")[0], "".join(name.partition("+")[1:])
    return f"{family}:reference{'_marked' * ('marked' in name)}{suffix}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diff")
    names = [*HEALTHY, *SCALED, *MEANS_OF_MEANS, *OTHERS]
    alone, four = [name for name in names if ":four" in name], ["demo:fsdp_tp"]
    job = HERE / "diff_job.py", folder
    python(*job, *dict.fromkeys(map(reference_of, names)), *alone, cwd=folder, timeout=500)
    torchrun(*job, *(name for name in names if name not in (*alone, *four)), cwd=folder, timeout=500)
    torchrun(*job, *four, nproc=4, cwd=folder, timeout=500)
    return folder


@pytest.fixture
def against_reference(folder):
    def compare(name, reference=None, **options):
        runs = (gradcapture.load(folder / each) for each in (reference or reference_of(name), name))
        return gradcapture.diff(*runs, **options)

    return compare


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_agrees_with_one_process_in_every_gradient_and_step(against_reference, folder, name):
    result = against_reference(name)
    assert result == []
    gradients = gradcapture.load(folder / reference_of(name)).graph().gradients
    assert result.notes[0].startswith(f"{len(gradients)} gradients and "), result.notes
    assert not [note for note in result.notes if "not compared" in note or "it seems" in note or "lacks" in note]
    assert ("no way to put these markers together" in " ".join(result.notes)) == (name == "experts:moe")


@pytest.mark.parametrize("name", SCALED)
def test_a_constant_ratio_is_named_once(against_reference, name):
    ratio, meaning, line = SCALED[name]
    (difference,) = against_reference(name)
    assert (difference.kind, difference.step, difference.module) == ("gradient", 0, "head")
    assert difference.ratio == pytest.approx(ratio, rel=1e-2 if "bf16" in name else 1e-4)
    assert f"{meaning}." in difference.message or f"{meaning} (accumulation steps)." in difference.message
    assert set(difference.parameters) == LANGUAGE - {"key.bias"}  # whose gradient is only rounding
    assert line in difference.source.text


@pytest.mark.parametrize("name", MEANS_OF_MEANS)
def test_a_mean_of_means_parts_at_the_loss_by_no_constant(against_reference, name):
    (difference,) = against_reference(name)
    assert (difference.kind, difference.module, difference.ratio) == ("gradient", "head", None)
    assert set(difference.parameters) == LANGUAGE - {"key.bias"}
    assert "mean of means" in difference.message


def test_saved_tensors_give_the_exact_distance_and_the_worst_element(against_reference, folder):
    import numpy as np

    first, difference = against_reference("padded:ddp+tensors")
    assert "nll_loss_backward" in first.message
    graphs = (gradcapture.load(folder / name).graph() for name in ("padded:reference+tensors", "padded:ddp+tensors"))
    name = difference.parameters[0]
    expected, found = (np.frombuffer(graph.saved[graph.gradients[name].saved], np.float32) for graph in graphs)
    worst = np.abs(found - expected).argmax()
    assert f"off by {100 * np.linalg.norm(found - expected) / np.linalg.norm(expected):.0f}% of" in difference.message
    assert f"is {found[worst]:.6g} for {expected[worst]:.6g}" in difference.message


@pytest.mark.parametrize("fault", LAYOUTS)
def test_a_wrong_layout_in_a_backward_is_traced_to_its_function(against_reference, fault):
    function, modules, marker, line = LAYOUTS[fault]
    (difference,) = against_reference(f"megatron:{fault}")
    assert (difference.kind, difference.module, difference.ratio) == ("gradient", modules[0], None)
    assert {name.partition(".")[0] for name in difference.parameters} == set(modules)
    assert f"the backward of {function}" in difference.message
    assert difference.source.function == "backward"

    first, _ = against_reference(f"megatron:{fault}_marked")
    assert first.kind == "marker"
    assert f"marker {marker}," in first.message and "in another order" in first.message and function in first.message

    first, _ = against_reference(f"megatron:{fault}+ops")
    assert first.kind == "op"
    assert line in first.source.text and f"the backward of {function}" in first.message


def test_a_gradient_is_received_in_the_backward_pass_of_its_microbatch(folder):
    graph = gradcapture.load(folder / "stages:healthy").graph(0)
    receives = [node for node in graph.nodes if node.collective and node.collective.kind == "recv"]
    assert [(node.phase, node.microbatch) for node in receives] == [("backward", 0), ("backward", 1)]


def test_stages_that_reuse_names_are_matched_by_their_weights(against_reference):
    (difference,) = against_reference("stages:undivided")
    assert (difference.ratio, difference.module) == (2, "10")
    assert {name.partition(".")[0] for name in difference.parameters} == {"0", "1", "3", "4", "6", "7", "9", "10"}


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [
        ("plain:ddp_relu_seed", "the starting weights differ", "same seed"),
        ("plain:ddp_data", "the inputs differ (tokens", "whole batch"),
        ("plain:ddp_labels", "the inputs differ (the int64[8, 4]", "whole batch"),
        ("dropout:ddp", "the random draws differ", "dropout"),
        ("plain:ddp_late", "the starting weights differ", "parted in step 1"),
    ],
)
def test_another_start_is_said_and_no_op_is_blamed(against_reference, name, cause, remedy):
    first, *rest = against_reference(name)
    assert (first.kind, first.module, first.source, first.ratio) == ("incomparable", None, None, None)
    assert "not comparable" in first.message and cause in first.message and remedy in first.message
    assert [(each.kind, each.module) for each in rest] == [("structure", "norm")] * ("relu" in name)


def test_an_op_that_only_the_parallel_job_has_explains_its_gradients(against_reference):
    (difference,) = against_reference("plain:ddp_relu")
    assert (difference.kind, difference.module) == ("structure", "norm")
    assert "aten.relu" in difference.message and "mean of means" not in difference.message
    assert "head.weight" in difference.parameters


@pytest.mark.parametrize(
    ("name", "kind", "parameters", "words"),
    [
        ("plain:manual_forgets", "gradient", {"norm.weight", "norm.bias"}, "not reduced"),
        ("plain:ddp_frozen", "structure", {"query.weight", "query.bias"}, "no gradient"),
        ("sgd:ddp_clip", "update", LANGUAGE - {"key.bias"}, "clipping"),
    ],
)
def test_other_faults_are_one_difference_and_later_steps_their_consequence(
    against_reference, name, kind, parameters, words
):
    result = against_reference(name)
    (difference,) = result
    assert (difference.kind, difference.step, set(difference.parameters)) == (kind, 0, parameters)
    assert words in difference.message
    assert "step 2: values were not compared, because the weights have been apart since step 0" in result.notes


def test_two_parallel_plans_compare_with_each_other(against_reference):
    assert against_reference("plain:fsdp1", reference="plain:ddp_micro") == []
    assert against_reference("demo:fsdp_tp", reference="demo:pp") == []
    assert [each.ratio for each in against_reference("plain:manual_sum", reference="plain:fsdp1")] == [2]


def test_an_op_on_one_rank_is_one_difference_between_runs_and_between_ranks(against_reference):
    between_runs = against_reference("plain:ddp_lone", reference="plain:ddp")
    between_ranks = against_reference("plain:ddp_lone", reference="plain:ddp_lone", ranks=(0, 1))
    for (difference,) in between_runs, between_ranks:
        assert (difference.kind, difference.module) == ("structure", "query")
        assert {place.rank for place in difference.in_run} == {1}
    assert "on rank 1 only" in between_runs[0].message and "query.weight" in between_runs[0].parameters
    assert any("not comparable" in note for note in between_ranks.notes)


def test_one_rank_of_a_parallel_job_is_compared_as_far_as_it_goes(against_reference):
    assert [each.ratio for each in against_reference("plain:manual_sum", ranks=(0, 1))] == [2]
    result = against_reference("plain:ddp", ranks=(0, 1))
    assert result == [] and any("needs all ranks" in note for note in result.notes)


def test_the_command_prints_text_or_json_without_torch(folder):
    no_torch = (
        "import sys, gradcapture.cli; status = gradcapture.cli.main(); sys.exit(status + 8 * ('torch' in sys.modules))"
    )
    wrong = python("-c", no_torch, "diff", "plain:reference", "plain:manual_sum", "--json", cwd=folder, check=False)
    assert wrong.returncode == 1
    report = json.loads(wrong.stdout)
    assert list(report) == ["differences"]
    (difference,) = report["differences"]
    assert list(difference) == ["kind", "message", "step", "parameters", "module", "source", "ratio"]
    assert (difference["ratio"], difference["source"].rpartition(":")[0]) == (2.0, str(HERE / "diff_cases.py"))

    text = cli("diff", "plain:reference", "plain:manual_sum", cwd=folder, check=False)
    assert text.returncode == 1 and "2.00, the world size" in text.stdout
    fine = cli("diff", "plain:ddp", "plain:ddp", "--ranks", 0, 1, "--steps", 0, 2, cwd=folder)
    assert fine.stdout.endswith("no differences\n")
    bad = cli("diff", "plain:reference", "plain:ddp", "--ranks", 0, 5, cwd=folder, check=False)
    assert (bad.returncode, bad.stderr) == (2, "gradcapture: the run has no rank 5; it has ranks 0-1\n")
