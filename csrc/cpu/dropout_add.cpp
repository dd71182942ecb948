// y = residual + dropout(x where gate > 0), in one pass.
//
// With x as the gate, this applies a ReLU. Backward is the same pass over the gradient, gated by x,
// and recomputes the mask. All tensors share one layout, and vectors run along its inner axis.

#include "dropout.h"
#include "layout.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 1024;

void drop_and_add(const DropoutAdd& call) {
  const DropoutMask mask(call.dropout, 0);
  const Block channel_keys(round_up(call.channels, kLanes) * sizeof(std::uint32_t));
  mask.channel_keys(0, call.channels, channel_keys.as<std::uint32_t>());

  FrameParts(call.batch).for_each_tile(kTileFrames, [&, mask](Index, const Tile& tile) {
    std::uint32_t frame_keys[kTileFrames];
    mask.frame_keys(tile.video, tile.first, tile.count, frame_keys);
    const std::uint32_t *row_keys = frame_keys, *column_keys = channel_keys.as<std::uint32_t>();
    Index rows = tile.count, columns = call.channels;
    if (!call.channels_last) std::swap(rows, columns), std::swap(row_keys, column_keys);

    for (Index row = 0; row < rows; ++row) {
      const auto row_of = [&](const View& view) -> float* {
        if (!view.data) return nullptr;
        return call.channels_last ? address(view, tile.video, 0, tile.first + row)
                                  : address(view, tile.video, row, tile.first);
      };
      const float *x = row_of(call.x), *gate = row_of(call.gate), *residual = row_of(call.residual);
      float* y = row_of(call.y);
      for (Index column = 0; column < columns; column += kLanes) {
        const Index lanes = columns - column;
        Vec value = load(x + column, lanes);
        if (gate) value = relu_grad(load(gate + column, lanes), value);
        if (mask.active()) value = mask.apply(value, load(column_keys + column), row_keys[row]);
        store(y + column, residual ? load(residual + column, lanes) + value : value, lanes);
      }
    }
  });
  zero_padding(call.y, call.batch, call.channels);
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const DropoutAdd& call) {
  DASS_ISA::drop_and_add(call);
}
