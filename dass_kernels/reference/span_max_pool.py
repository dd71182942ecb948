import torch
from torch import Tensor


def sizes_and_strides(clips: int, dense: int) -> list[tuple[int, int]]:
    """Each length that a candidate span can have, and the stride between such spans' starts."""
    found, stride = [], 1
    for size in range(1, clips + 1):
        if size > dense * stride:
            stride *= 2
        if size % stride == 0:
            found.append((size, stride))
    return found


def count_spans(clips: int, dense: int) -> int:
    return sum((clips - size) // stride + 1 for size, stride in sizes_and_strides(clips, dense))


def spans(clips: int, dense: int) -> Tensor:
    pairs = [
        (start, start + size)
        for size, stride in sizes_and_strides(clips, dense)
        for start in range(0, clips - size + 1, stride)
    ]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2)


def span_max_pool(x: Tensor, dense: int, lengths: Tensor | None) -> Tensor:
    pairs = sizes_and_strides(x.shape[2], dense)
    y = torch.cat([x[..., :0], *(x.unfold(2, *pair).max(3).values for pair in pairs)], 2)
    if lengths is None:
        return y
    ends = spans(x.shape[2], dense)[:, 1].to(x.device)
    return torch.where(ends <= lengths[:, None, None], y, 0)
