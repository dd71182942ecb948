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
}
VARIANTS = [
    *((name, {}) for name in SMALL_MODELS),
    *(("dass", {"first_stage": kind}) for kind in ("att", "dilated", "dual")),
    ("dass", {"first_stage": "ed", "later_stages": "ed", **_ED}),
    ("asformer", {"window": "corrected"}),
    *((name, {"sparse": True, "attention": "both"}) for name in ("mstcn", "mstcn2", "asrf", "bcn")),
]


def without_dropout(name):
    extra = {"asformer": {"channel_dropout": 0.0}, "edtcn": {}}.get(name, {"input_dropout": 0.0})
    return SMALL_MODELS[name] | {"dropout": 0.0} | extra
