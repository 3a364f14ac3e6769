// The CUDA back end: one object for each device, made at its first use.
#include "core/backend.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <type_traits>

#include "cuda/moe/route.hpp"
#include "cuda/portable/run.hpp"
#include "cuda/quantize/quantize.hpp"
#include "cuda/rows/rows.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/sm90/run.hpp"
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

// Each kind of Device has its plans, and the kernels that run them, in its own namespace.
template <class Device, Planned Problem>
size_t workspace_on(const Device& device, const Problem& problem) {
  return workspace_bytes(choose_plan(problem, device), problem);
}

template <class Device, Planned Problem>
void run_on(const Device& device, const Problem& problem, const Context& context) {
  const auto plan = choose_plan(problem, device);
  run(plan, problem, device, with_workspace(context, workspace_bytes(plan, problem)));
}

template <class Device>
constexpr bool kIsPortable = std::is_same_v<Device, portable::Device>;

// The other calls have the same kernels on every GPU.
template <class Device, class Problem>
size_t workspace_on(const Device& /*device*/, const Problem& problem) {
  if constexpr (std::is_same_v<Problem, SortProblem>)
    return gpu::workspace_bytes(problem, kIsPortable<Device>);
  if constexpr (requires { gpu::workspace_bytes(problem); }) return gpu::workspace_bytes(problem);
  return 0;
}

template <class Device, class Problem>
void run_on(const Device& device, const Problem& problem, const Context& given) {
  const Context context = with_workspace(given, workspace_on(device, problem));
  gpu::run(problem, gpu::Placement(context.stream, {}, device.sms), context.workspace);
}

template <class Device>
class GpuBackend final : public Backend {
 public:
  GpuBackend(int index, const char* name, const Device& device)
      : index_(index), name_(name), device_(device) {
    const DeviceScope scope(index_);
    load_kernels(device_);
    gpu::load_quantize_kernels();
    gpu::load_route_kernels();
    gpu::load_sort_kernels(kIsPortable<Device>);
    gpu::load_scatter_kernels();
    gpu::load_gather_kernels();
  }

  [[nodiscard]] std::string describe() const override {
    return concat(kIsPortable<Device> ? "portable (mma.sync, cp.async)" : "sm90 (wgmma, TMA)", " on ", name_,
                  ", ", device_.sms, " SMs");
  }

  [[nodiscard]] std::vector<std::string> plans(PlannedProblem any) const override {
    return std::visit([&](const auto* problem) { return list_plans(*problem, device_); }, any);
  }

  [[nodiscard]] size_t workspace_bytes(AnyProblem any) const override {
    return std::visit([&](const auto* problem) { return workspace_on(device_, *problem); }, any);
  }

  void run(AnyProblem any, const Context& given) const override {
    Context context = given;
    context.stream.portable = kIsPortable<Device>;
    const DeviceScope scope(index_);
    std::visit([&](const auto* problem) { run_on(device_, *problem, context); }, any);
  }

 private:
  int index_;
  std::string name_;
  Device device_;
};

const Backend* make_backend(int index) {
  const cudaDeviceProp gpu = properties_of(index);
  const int capability = 10 * gpu.major + gpu.minor, sms = gpu.multiProcessorCount;
  const auto shared_bytes = static_cast<int>(gpu.sharedMemPerBlockOptin);
  const char* setting = std::getenv("NARROWGAUGE_BACKEND");  // NOLINT(concurrency-mt-unsafe)
  const std::string name = concat("device ", index, " (", gpu.name, ')');
  if (plan::gpu_kind(name, capability, setting == nullptr ? "" : setting) == plan::GpuKind::kHopper)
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
