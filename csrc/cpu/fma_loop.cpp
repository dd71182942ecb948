// Measures the CPU's peak rate, with independent multiply-adds that touch no memory.

#include "parallel.h"

template <>
void dass::run<dass::Isa::DASS_ISA>(const FmaLoop& call) {
  using namespace DASS_ISA;
  constexpr int kChains = kRegisters - 4;
  parallel(call.threads, call.threads, [&](Index) {
    volatile float opaque = 0.5f;
    const Vec half = splat(opaque);
    Vec chains[kChains];
    DASS_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque);
    for (Index round = 0; round < call.rounds; ++round) {
      DASS_UNROLL
      for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * half + half;
    }
    DASS_UNROLL
    for (int i = 0; i < kChains; ++i) opaque = sum_lanes(chains[i]);
  });
  *call.flops = 2.0 * kLanes * kChains * call.rounds * call.threads;
}
