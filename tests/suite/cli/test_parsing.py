import pytest

from lossbench.cli import parsing
from lossbench.errors import UsageError


def parse_flags(**flags):
    return parsing.parse_options({"out": "run", **flags}, "")


def test_common_spellings_are_accepted():
    options = parse_flags(
        loss=["Soft_Margin, FOCAL", "focal"], dtype=["bf16,FP32"], framework=["PyTorch"],
        device=["GPU"], reduction=["None"], shape=["32X152, 8 × 500_000"], preset="Quick",
    )  # fmt: skip
    assert options.losses == ("soft-margin", "focal")
    assert options.dtypes == ("bfloat16", "float32")
    assert (options.frameworks, options.devices, options.reductions) == (
        ("torch",),
        ("cuda",),
        ("none",),
    )
    assert (options.shapes, options.preset) == (((32, 152), (8, 500_000)), "quick")


@pytest.mark.parametrize("argument, gpu", [("cuda:0", 0), ("GPU : 1", 1), ("cuda", None)])
def test_gpu_index_is_parsed(argument, gpu):
    options = parse_flags(device=[f"cpu,{argument}"])
    assert (options.devices, options.gpu) == (("cpu", "cuda"), gpu)


def test_impl_argument_also_sets_the_reference_parameter():
    options = parse_flags(
        loss=["focal"], impl=["a.b:C"], impl_arg=["gamma = 1.5", "mode=fast", "on=True"]
    )
    assert options.parameters == {"gamma": 1.5}
    assert options.impl_arguments == {"gamma": 1.5, "mode": "fast", "on": True}


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"loss": ["focl"]}, "did you mean focal"),
        ({"shape": ["32,152"]}, "such as 32x152"),
        ({"device": ["cuda:0,cuda:1"]}, "several GPUs"),
        ({"shape": ["0x3"]}, "not a shape"),
        ({"shape": ["10000000x10000000"]}, "GB"),
        ({"gamma": float("nan")}, "γ is nan"),
        ({"alpha": -1.0}, "with --loss focal"),
        ({"alpha": 1.5, "loss": ["focal"]}, "expected 0 to 1"),
        ({"gamma": 1.0, "impl": ["a.b:C"], "impl_arg": ["gamma=2"]}, "disagree"),
        ({"impl": ["a.b:C"], "loss": ["bce,focal"]}, "needs one --loss"),
        ({"impl": ["losses.py"]}, "lacks a name"),
        ({"impl": ["nowhere.py:f"]}, "there is no file"),
        ({"features": ["0"]}, "expected an integer from 1"),
        ({"features": ["64"], "loss": ["dice"]}, "does not apply to dice"),
        ({"features": ["64"], "sample": 3}, "omit --features"),
        ({"features": ["64"], "data": "batch.npz"}, "holds logits"),
        ({"features": None, "loss": ["dice"], "impl": ["a.b:C"]}, "omit --loss dice"),
        ({"features": None, "loss": ["siglip"], "shape": ["4x8"]}, "square"),
        ({"loss": ["dice"]}, "only parity and bench"),
        ({"smooth": -1.0}, "smooth is -1"),
        ({"impl_arg": ["a=1"]}, "requires --impl"),
        ({"python": ["paddle=/nowhere"]}, "not a Python interpreter"),
    ],
)
def test_invalid_flag_error_names_the_cause(flags, message):
    with pytest.raises(UsageError, match=message):
        parse_flags(**flags)


def test_recorded_command_has_no_local_paths():
    argument = ["bench", "--out", "/a", "--python=paddle=/b", "--resume", "--shape", "2 x 3"]
    assert parsing.format_command_line(argument) == "lossbench bench --shape '2 x 3'"
