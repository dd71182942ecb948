"""A small form of each model, and of each change that DASS makes to one."""

SMALL = {"n_stages": 2, "n_layers": 4, "n_features": 16}
_ED = {"mid_channels": [12, 16]}
SMALL_MODELS = {
    "dass": SMALL,
    "mstcn": SMALL,
    "mstcn2": SMALL | {"first_layers": 5},
    "asformer": SMALL,
    "asrf": SMALL,
    "bcn": SMALL | {"barrier_features": 8, "post_features": 8},
    "edtcn": _ED | {"kernel_size": 9},
    "diffact": {"n_layers": 4, "n_features": 16, "taps": [1, 3], "decoder_layers": 3}
    | {"decoder_features": 8, "time_features": 16, "sampling_steps": 4},
    "fact": {"n_features": 24, "frame_width": 16, "frame_depth": 4, "token_width": 8, "heads": 2}
    | {"token_depth": 1, "ffn_width": 16, "n_tokens": 8},
}
# The others predict by sampling or matching, and have tests of their own.
FEED_FORWARD = [name for name in SMALL_MODELS if name not in ("diffact", "fact")]
VARIANTS = [
    *((name, {}) for name in FEED_FORWARD),
    *(("dass", {"first_stage": kind}) for kind in ("att", "dilated", "dual")),
    ("dass", {"first_stage": "ed", "later_stages": "ed", **_ED}),
    ("asformer", {"window": "corrected"}),
    *((name, {"sparse": True, "attention": "both"}) for name in ("mstcn", "mstcn2", "asrf", "bcn")),
]


def without_dropout(name):
    extra = {"asformer": {"channel_dropout": 0.0}, "edtcn": {}}.get(name, {"input_dropout": 0.0})
    return SMALL_MODELS[name] | {"dropout": 0.0} | extra
