// Runs a twin on the registers of one warp: ten go into each lane, and four come out.

#include "twins.h"

namespace {

using namespace dass::gpu;

template <class Operand>
void multiply(const std::uint32_t* in, std::uint32_t* out) {
  float c[4];
  std::memcpy(c, in + 6, sizeof(c));
  mma<Operand>(c[0], c[1], c[2], c[3], {in[0], in[1], in[2], in[3]}, in[4], in[5]);
  std::memcpy(out, c, sizeof(c));
}

void convert(const std::uint32_t* in, std::uint32_t* out) {
  const float high = __uint_as_float(in[0]), low = __uint_as_float(in[1]);
  out[0] = round_to_tf32(high), out[1] = round_to_tf32(high, true);
  out[2] = round_to_pair<__nv_bfloat16>(low, high), out[3] = round_to_pair<__half>(low, high);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void run_twin(int which, const std::uint32_t* in,
                                                                std::uint32_t* out) {
  const auto twin =
      std::vector{multiply<float>, multiply<__nv_bfloat16>, multiply<__half>, convert}[which];
  emulator::run({[=] { twin(in + 10 * threadIdx.x, out + 4 * threadIdx.x); }, 1, 32, 0, false});
}
