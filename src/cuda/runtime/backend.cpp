// The CUDA back end: one object for each device, made at its first use.
#include "core/backend.hpp"

#include <array>
#include <atomic>
#include <mutex>

#include "cuda/moe/route.hpp"
#include "cuda/quantize/quantize.hpp"
#include "cuda/rows/rows.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/sm90/gemm/gemm.hpp"
#include "cuda/sm90/moe/moe.hpp"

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
  if (properties.major != 9 || properties.minor != 0) {
    fail(NG_UNSUPPORTED_DEVICE, "device ", device, " (", properties.name, ") has compute capability ",
         properties.major, '.', properties.minor, "; the kernels need Hopper, 9.0");
  }
  return properties;
}

class HopperBackend final : public Backend {
 public:
  HopperBackend(int index, const cudaDeviceProp& properties)
      : index_(index),
        name_(properties.name),
        device_{properties.multiProcessorCount, static_cast<int>(properties.sharedMemPerBlockOptin),
                properties.l2CacheSize} {
    const DeviceScope scope(index_);
    sm90::load_moe_kernels(device_);
    sm90::load_gemm_kernels(device_);
    device_.clusters = sm90::count_clusters(device_);
    gpu::load_quantize_kernels();
    gpu::load_route_kernels();
    gpu::load_sort_kernels();
    gpu::load_scatter_kernels();
    gpu::load_gather_kernels();
  }

  [[nodiscard]] std::string describe() const override {
    return concat("sm90 (wgmma, TMA) on ", name_, ", ", device_.sms, " SMs");
  }

  [[nodiscard]] std::vector<std::string> gemm_plans(const GemmProblem& problem) const override {
    return sm90::list_plans(problem, device_);
  }

  [[nodiscard]] size_t gemm_workspace(const GemmProblem& problem) const override {
    return sm90::workspace_bytes(sm90::choose_plan(problem, device_), problem);
  }

  void gemm(const GemmProblem& problem, const Context& context) const override {
    plan_and_run(problem, context);
  }

  [[nodiscard]] std::vector<std::string> masked_moe_plans(const MaskedMoeProblem& problem) const override {
    return sm90::list_plans(problem, device_);
  }

  [[nodiscard]] size_t masked_moe_workspace(const MaskedMoeProblem& problem) const override {
    return sm90::workspace_bytes(sm90::choose_plan(problem, device_), problem);
  }

  void masked_moe(const MaskedMoeProblem& problem, const Context& context) const override {
    plan_and_run(problem, context);
  }

  [[nodiscard]] std::vector<std::string> moe_plans(const MoeProblem& problem) const override {
    return sm90::list_plans(problem, device_);
  }

  [[nodiscard]] size_t moe_workspace(const MoeProblem& problem) const override {
    return sm90::workspace_bytes(sm90::choose_plan(problem, device_), problem);
  }

  void moe(const MoeProblem& problem, const Context& context) const override {
    plan_and_run(problem, context);
  }

  [[nodiscard]] size_t quantize_workspace(const QuantizeProblem& problem) const override {
    return gpu::quantize_workspace(problem);
  }

  void quantize(const QuantizeProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::quantize(problem, context);
  }

  [[nodiscard]] size_t act_and_mul_workspace(const ActivationProblem& problem) const override {
    return gpu::act_and_mul_workspace(problem);
  }

  void act_and_mul(const ActivationProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::act_and_mul(problem, context);
  }

  void route(const RouteProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::route(problem, context.stream);
  }

  [[nodiscard]] size_t sort_pairs_workspace(const SortProblem& problem) const override {
    return gpu::sort_pairs_workspace(problem);
  }

  void sort_pairs(const SortProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::sort_pairs(problem, context);
  }

  void scatter_rows(const ScatterProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::scatter_rows(problem, context.stream);
  }

  void gather_rows(const GatherProblem& problem, const Context& context) const override {
    const DeviceScope scope(index_);
    gpu::gather_rows(problem, context.stream);
  }

 private:
  template <class Problem>
  void plan_and_run(const Problem& problem, const Context& context) const {
    const auto plan = sm90::choose_plan(problem, device_);
    require_workspace(context, sm90::workspace_bytes(plan, problem));
    const DeviceScope scope(index_);
    sm90::run(plan, problem, device_, context);
  }

  int index_;
  std::string name_;
  sm90::Device device_;
};

}  // namespace

const Backend& cuda_backend(int device) {
  static std::array<std::atomic<const Backend*>, kMaxDevices> backends;
  static std::mutex making;
  require(device >= 0 && device < kMaxDevices, "device is ", device, "; it must be below ", kMaxDevices);
  std::atomic<const Backend*>& backend = backends.at(static_cast<size_t>(device));
  if (backend.load() == nullptr) {
    const std::scoped_lock lock(making);
    // Never freed: other threads may still be calling when the process exits.
    if (backend.load() == nullptr) backend.store(new HopperBackend(device, properties_of(device)));
  }
  return *backend.load();
}

}  // namespace ng
