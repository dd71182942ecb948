"""DASS: the default model, and the configuration of its original source code."""

from dass.errors import DassError
from dass.models.edtcn import MID_CHANNELS, read_encoder_decoder
from dass.models.mstcn import DUAL_RENAMES
from dass.models.multi_stage import FIRST_DILATIONS, from_options
from dass.models.registry import SPARSE_DILATION
from dass.models.segmenter import Recipe
from dass.models.spec import (
    SIZES,
    ModelSpec,
    Options,
    PeerFormat,
    StateDict,
    check_given,
    count_modules,
    has_key,
    out_channels,
)
from dass.models.stages import PLAIN_FIRST_STAGE
from dass_kernels.ops.ltam import Scale


def _read_options(
    state: StateDict,
    first_stage: str | None = None,
    first_dilation: int | None = None,
    window: int = 151,
    scale: Scale = None,
) -> Options:
    if first_stage is None and "stage1.enc1.weight" in state:
        first_stage = "ed"
    if first_stage is None and "stage1.layers.0.conv_fusion.weight" in state:
        first_stage = "dual"
    check_given("first_stage", first_stage, tuple(FIRST_DILATIONS))
    assert first_stage is not None
    if first_dilation is None:
        first_dilation = FIRST_DILATIONS[first_stage]
        # These kinds reach the same dilation as the later stages.
        if first_stage in ("local", "att", "dilated") and count_modules(state, "stages.0.layers"):
            left_out = count_modules(state, "stages.0.layers") - count_modules(
                state, "stage1.layers"
            )
            first_dilation = 2 ** max(0, left_out)
    if not isinstance(first_dilation, int) or first_dilation.bit_count() != 1:
        raise DassError(f"first_dilation must be a power of two, not {first_dilation!r}")
    stages = ["stage1", *(f"stages.{index}" for index in range(count_modules(state, "stages")))]
    options: Options = {
        "first_stage": first_stage,
        "first_dilation": first_dilation,
        "window": window,
        "scale": scale,
        "priors": "priors.typical_length" in state,
        "n_stages": len(stages),
        "later_stages": ["ed" if f"{s}.enc1.weight" in state else "dilated" for s in stages[1:]],
    }
    for stage in stages:
        if f"{stage}.enc1.weight" in state:
            options |= read_encoder_decoder(state, stage)
        elif stage == "stage1":
            options["n_features"] = out_channels(state, "stage1.conv_in")
            layers = count_modules(state, "stage1.layers") + first_dilation.bit_length() - 1
            options["first_layers"] = layers
        else:
            options["n_features"] = out_channels(state, f"{stage}.conv_in")
            options["n_layers"] = count_modules(state, f"{stage}.layers")
    return options


def _guesses(options: Options) -> dict[str, str]:
    guesses = {} if options["first_stage"] == "ed" else {"first_dilation": "another power of two"}
    if options["first_stage"] == "local":
        guesses["window"] = "another odd number of frames for LTAM"
        guesses["scale"] = "mean, as dass train has it, or a number"
    return guesses


DASS_SOURCE = ModelSpec(
    from_options,
    {
        **SIZES,
        **PLAIN_FIRST_STAGE,
        "first_stage": "local",
        "first_dilation": None,
        "input_dropout": 0.5,
        "attention": None,
        "scale": None,
        "first_layers": None,
        "later_stages": "dilated",
        "kernel_size": 15,
        "mid_channels": list(MID_CHANNELS),
        "causal": False,
        "priors": False,
    },
    takes_partial_labels=True,
    takes_multi_label=True,
)
DASS = ModelSpec(
    from_options,
    DASS_SOURCE.options
    | {"n_stages": 2, "first_dilation": SPARSE_DILATION, "scale": "mean", "priors": True},
    Recipe(
        learning_rate=2e-3,
        standardize=True,
        warmup_epochs=1,
        average=True,
        swap=0.5,
        warp=0.5,
        class_noise=1.5,
        adapt=True,
    ),
    PeerFormat(
        lambda keys: has_key(keys, r"(stage1\.)?(layers|conv_fusion)\.|stages\."),
        [(r"^pe1?\.pe$", ""), (r"^(conv_in|conv_out|layers)\.", r"stage1.\1."), *DUAL_RENAMES],
        _read_options,
        _guesses,
    ),
    takes_partial_labels=True,
    takes_multi_label=True,
)
