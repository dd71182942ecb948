from benchmarks import goals
from benchmarks.summary import Row
from benchmarks.work import FUSED

WORKS = (
    *("DASS", "DASS, T=1000", "LTAM, T=6000", "ASFormer", "`dass`, T=6000", "T=6000", "T=60000"),
    *(f"Layer, C={channels}" for channels in (32, 128, 256, 512)),
)


def test_a_goal_whose_data_is_absent_is_not_measured():
    rows = [Row(work, form, 1, 1, 5, memory=1) for work in WORKS for form in (FUSED, "unfold")]
    rows.append(Row("Ten times the length", "T=60000", 1, 1))
    lines = goals.table(rows)
    (unmeasured,) = (line for line in lines if "Not measured" in line)
    assert "GTEA" in unmeasured
    assert "Met" in next(line for line in lines if "LTAM" in line)
