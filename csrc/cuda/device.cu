// Queries a card's properties, once per card.

#include <map>
#include <mutex>
#include <set>

#include "launch.cuh"

namespace dass::gpu {
namespace {

__global__ void probe_kernel(int) {}

std::mutex mutex;

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "describe the device");
  return value;
}

}  // namespace

const Card& use_card(int device) {
  check(cudaSetDevice(device), "select the device");
  static std::map<int, Card> cards;
  const std::lock_guard lock(mutex);
  if (const auto known = cards.find(device); known != cards.end()) return known->second;
  // Every kernel is built for the same architectures, so this one speaks for all.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel), "load the kernels");
  return cards[device] = {attribute(cudaDevAttrMultiProcessorCount, device),
                          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                          attributes.ptxVersion};
}

void allow_all_shared_memory(const void* kernel, int device) {
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({kernel, device})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)),
        "give a kernel its shared memory");
  allowed.insert({kernel, device});
}

}  // namespace dass::gpu
