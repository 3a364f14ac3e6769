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
#include "cuda/sm90/gemm/gemm.hpp"
#include "cuda/sm90/moe/moe.hpp"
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
template <class Device>
class GpuBackend final : public Backend {
 public:
  static constexpr bool kPortable = std::is_same_v<Device, portable::Device>;

  GpuBackend(int index, const char* name, const Device& device)
      : index_(index), name_(name), device_(device) {
    const DeviceScope scope(index_);
    if constexpr (kPortable) {
      portable::load_kernels(device_);
    } else {
      sm90::load_moe_kernels(device_);
      sm90::load_gemm_kernels(device_);
      device_.clusters = sm90::count_clusters(device_);
    }
    gpu::load_quantize_kernels();
    gpu::load_route_kernels();
    gpu::load_sort_kernels(kPortable);
    gpu::load_scatter_kernels();
    gpu::load_gather_kernels();
  }

  [[nodiscard]] std::string describe() const override {
    return concat(kPortable ? "portable (mma.sync, cp.async)" : "sm90 (wgmma, TMA)", " on ", name_, ", ",
                  device_.sms, " SMs");
  }

  [[nodiscard]] std::vector<std::string> gemm_plans(const GemmProblem& problem) const override {
    return list_plans(problem, device_);
  }

  [[nodiscard]] size_t gemm_workspace(const GemmProblem& problem) const override {
    return workspace_bytes(choose_plan(problem, device_), problem);
  }

  void gemm(const GemmProblem& problem, const Context& context) const override {
    plan_and_run(problem, context);
  }

  [[nodiscard]] std::vector<std::string> masked_moe_plans(const MaskedMoeProblem& problem) const override {
    return list_plans(problem, device_);
  }

  [[nodiscard]] size_t masked_moe_workspace(const MaskedMoeProblem& problem) const override {
    return workspace_bytes(choose_plan(problem, device_), problem);
  }

  void masked_moe(const MaskedMoeProblem& problem, const Context& context) const override {
    plan_and_run(problem, context);
  }

  [[nodiscard]] std::vector<std::string> moe_plans(const MoeProblem& problem) const override {
    return list_plans(problem, device_);
  }

  [[nodiscard]] size_t moe_workspace(const MoeProblem& problem) const override {
    return workspace_bytes(choose_plan(problem, device_), problem);
  }

  void moe(const MoeProblem& problem, const Context& context) const override {
    plan_and_run(problem, context);
  }

  [[nodiscard]] size_t quantize_workspace(const QuantizeProblem& problem) const override {
    return gpu::quantize_workspace(problem);
  }

  void quantize(const QuantizeProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::quantize(problem, own(context), device_.sms);
  }

  [[nodiscard]] size_t act_and_mul_workspace(const ActivationProblem& problem) const override {
    return gpu::act_and_mul_workspace(problem);
  }

  void act_and_mul(const ActivationProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::act_and_mul(problem, own(context), device_.sms);
  }

  void route(const RouteProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::route(problem, own(context).stream);
  }

  [[nodiscard]] size_t sort_pairs_workspace(const SortProblem& problem) const override {
    return gpu::sort_pairs_workspace(problem, kPortable);
  }

  void sort_pairs(const SortProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::sort_pairs(problem, own(context));
  }

  void scatter_rows(const ScatterProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::scatter_rows(problem, own(context).stream);
  }

  void gather_rows(const GatherProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::gather_rows({problem}, own(context).stream);
  }

 private:
  static Context own(Context context) {
    context.stream.portable = kPortable;
    return context;
  }

  template <class Problem>
  void plan_and_run(const Problem& problem, const Context& context) const {
    const auto plan = choose_plan(problem, device_);
    require_workspace(context, workspace_bytes(plan, problem));
    const DeviceScope scope(index_);
    run(plan, problem, device_, own(context));
  }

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
