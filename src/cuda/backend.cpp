// The CUDA back end: one object for each device, made at its first use.
#include "core/backend.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "cuda/calls.hpp"
#include "cuda/runtime/driver.hpp"
#include "plan/gpu_kind.hpp"

namespace ng {
namespace {

constexpr int kMaxDevices = 64;

// Makes a device current for one call. It restores the caller's context rather than its device, because a
// thread that had none would otherwise gain one on device 0.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    static const auto get_context = gpu::driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static const auto set_context = gpu::driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    int current = -1;
    if (get_context(&previous_) == CUDA_SUCCESS && previous_ != nullptr)
      gpu::check(cudaGetDevice(&current), "find the current device");
    if (current == device) return;
    gpu::check(cudaSetDevice(device), "select the device");
    restore_ = set_context;
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (restore_ != nullptr) restore_(previous_);
  }

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

cudaDeviceProp properties_of(int device) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) fail(NG_UNSUPPORTED_DEVICE, "no NVIDIA driver is installed");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    fail(NG_UNSUPPORTED_DEVICE, "the NVIDIA driver supports CUDA ", driver / 1000, '.', driver % 1000 / 10,
         "; this build needs a driver for CUDA ", CUDART_VERSION / 1000);
  }
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    cudaGetLastError();
    fail(NG_UNSUPPORTED_DEVICE, "CUDA finds no GPU: ", cudaGetErrorString(result));
  }
  require(device < count, "device is ", device, "; it must be below the number of GPUs, ", count);
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, device), "describe the device");
  return properties;
}

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

template <class Device>
class GpuBackend final : public Backend {
 public:
  GpuBackend(int index, const char* name, const Device& device)
      : index_(index), name_(name), gpu_{device, {device.sms, device.shared_bytes}} {
    const DeviceScope scope(index_);
    constexpr bool kPortable = gpu::Gpu<Device>::kPortable;
    if constexpr (!kPortable) load_kernels(gpu_.own);
    portable::load_kernels(gpu_.portable, kPortable);
    gpu::load_quantize_kernels();
    gpu::load_router_kernels();
    gpu::load_route_kernels();
    gpu::load_sort_kernels(kPortable);
    gpu::load_scatter_kernels();
    gpu::load_gather_kernels();
  }

  [[nodiscard]] std::string describe() const override {
    return concat(gpu::Gpu<Device>::kPortable ? "portable (mma.sync, cp.async)" : "sm90 (wgmma, TMA)", " on ",
                  name_, ", ", gpu_.own.sms, " SMs", starts_early_ ? "" : ", without early starts");
  }

  [[nodiscard]] std::vector<std::string> plans(PlannedProblem any) const override {
    return std::visit([&](const auto* problem) { return call_for(*problem).plans(); }, any);
  }

  [[nodiscard]] size_t workspace_bytes(AnyProblem any) const override {
    return std::visit([&](const auto* problem) { return call_for(*problem).bytes(); }, any);
  }

  void run(AnyProblem any, const Context& given) const override {
    Context context = given;
    context.stream.portable = gpu::Gpu<Device>::kPortable;
    const DeviceScope scope(index_);
    gpu::begin_call(starts_early_);
    std::visit(
        [&](const auto* problem) {
          const auto call = call_for(*problem);
          call.run(with_workspace(context, call.bytes()));
        },
        any);
  }

 private:
  template <class Problem>
  [[nodiscard]] gpu::Call<Device, Problem> call_for(const Problem& problem) const {
    return {gpu_, problem};
  }

  int index_;
  std::string name_;
  gpu::Gpu<Device> gpu_;
  bool starts_early_ = plan::calls_start_early(setting("NARROWGAUGE_EARLY_START"));
};

const Backend* make_backend(int index) {
  const cudaDeviceProp gpu = properties_of(index);
  const int capability = 10 * gpu.major + gpu.minor, sms = gpu.multiProcessorCount;
  const auto shared_bytes = static_cast<int>(gpu.sharedMemPerBlockOptin);
  const std::string name = concat("device ", index, " (", gpu.name, ')');
  if (plan::gpu_kind(name, capability, setting("NARROWGAUGE_BACKEND")) == plan::GpuKind::kHopper)
    return new GpuBackend(index, gpu.name, sm90::Device{sms, shared_bytes, gpu.l2CacheSize});
  // Hopper then runs what Ada would.
  return new GpuBackend(index, gpu.name,
                        portable::Device{sms, capability == 90 ? plan::kAdaSharedBytes : shared_bytes});
}

}  // namespace

const Backend& cuda_backend(int device) {
  static std::array<std::atomic<const Backend*>, kMaxDevices> backends;
  static std::mutex making;
  require(device >= 0 && device < kMaxDevices, "device is ", device, "; it must be below ", kMaxDevices);
  std::atomic<const Backend*>& backend = backends.at(static_cast<size_t>(device));
  if (backend.load() == nullptr) {
    const std::scoped_lock lock(making);
    // Never freed: other threads may still be calling when the process exits.
    if (backend.load() == nullptr) backend.store(make_backend(device));
  }
  return *backend.load();
}

}  // namespace ng
