"""MS-TCN and MS-TCN++, with their published recipes."""

import functools

from dass.models.multi_stage import from_options
from dass.models.segmenter import Recipe
from dass.models.spec import SIZES, ModelSpec, PeerFormat, count_modules, has_key, read_sizes
from dass.models.stages import PLAIN_FIRST_STAGE

PLAIN_RENAMES = [("conv_1x1", "conv_in")]
DUAL_RENAMES = [
    ("conv_1x1_in", "conv_in"),
    (r"^stage1\.(conv_dilated_[12]|conv_fusion)\.(\d+)", r"stage1.layers.\2.\1"),
    *PLAIN_RENAMES,
]

MSTCN = ModelSpec(
    from_options,
    SIZES | PLAIN_FIRST_STAGE | {"causal": False, "priors": False},
    peer=PeerFormat(lambda keys: has_key(keys, r"stage1\.layers\.0\.conv_1x1"), PLAIN_RENAMES),
    takes_partial_labels=True,
    takes_multi_label=True,
)
MSTCN2 = ModelSpec(
    functools.partial(from_options, first_stage="dual"),
    SIZES | PLAIN_FIRST_STAGE | {"first_layers": 11, "priors": False},
    Recipe(epochs=100),
    PeerFormat(
        lambda keys: has_key(keys, r"PG\."),
        [(r"^PG\.", "stage1."), (r"^Rs\.", "stages."), *DUAL_RENAMES],
        lambda state: (
            read_sizes(state) | {"first_layers": count_modules(state, "stage1.layers") or 1}
        ),
    ),
    takes_partial_labels=True,
    takes_multi_label=True,
)
