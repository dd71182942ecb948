// Whether the driver and the card can run this build.

#include "launch.cuh"

namespace dass::gpu {
namespace {

__global__ void probe_kernel(int) {}

}  // namespace

std::string why_unusable(int device) {
  try {
    check(cudaSetDevice(device), "select the device");
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe_kernel), "load the kernels");
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace dass::gpu
