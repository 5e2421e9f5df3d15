// The parts of a CUDA build that torch asks for from C++: a device guard, hooks and pinned memory.
// They keep only the current device and stream, and which memory is pinned. All else is asked of Python.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

using namespace c10;

namespace {

// driver.py declares the same fields, in this order. Streams and events are numbers.
struct Callbacks {
  int64_t (*new_stream)();
  int64_t (*record_event)(int64_t stream, bool timed);
  void (*wait_event)(int64_t stream, int64_t event);
  bool (*query_event)(int64_t event);
  void (*synchronize_event)(int64_t event);
  void (*synchronize_device)();
  double (*elapsed_milliseconds)(int64_t begin, int64_t end);
  void (*host_access)(const char* name, uintptr_t address, size_t size);
} python;

DeviceIndex device_count = 0;
bool started = false;
// As in CUDA, a new thread begins on GPU 0 and in the default stream.
thread_local DeviceIndex current_device = 0;
thread_local StreamId current_stream = 0;

Stream stream_on(Device device, StreamId id) {
  return Stream(Stream::UNSAFE, Device(kCUDA, device.has_index() ? device.index() : current_device), id);
}

int64_t number_of(void* event) { return reinterpret_cast<int64_t>(event); }

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_on(device, python.new_stream()); }
  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const Stream& stream) const override {
    return python.query_event(python.record_event(stream.id(), false));
  }
  void synchronizeStream(const Stream& stream) const override {
    python.synchronize_event(python.record_event(stream.id(), false));
  }
  void synchronizeDevice(const DeviceIndex) const override { python.synchronize_device(); }

  // An event that was never recorded is null, and counts as over.
  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag flag) const override {
    *event = reinterpret_cast<void*>(python.record_event(stream.id(), flag == EventFlag::BACKEND_DEFAULT));
  }
  void block(void* event, const Stream& stream) const override {
    if (event) python.wait_event(stream.id(), number_of(event));
  }
  bool queryEvent(void* event) const override { return !event || python.query_event(number_of(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) python.synchronize_event(number_of(event));
  }
  double elapsedTime(void* begin, void* end, const DeviceIndex) const override {
    double milliseconds = python.elapsed_milliseconds(number_of(begin), number_of(end));
    TORCH_CHECK(!std::isnan(milliseconds), "Both events must be completed before calculating elapsed time.");
    return milliseconds;
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// The end of each range of pinned memory, by its start. Neither is destroyed, since tensors may outlive them at exit.
auto& pinned = *new std::map<uintptr_t, uintptr_t>;
auto& pinned_mutex = *new std::mutex;

bool overlaps_pinned(uintptr_t start, size_t size) {
  std::lock_guard lock(pinned_mutex);
  auto after = pinned.lower_bound(start + size);
  return after != pinned.begin() && std::prev(after)->second > start;
}

// Tells Python of the pinned tensors that an operator on the host is given.
std::unique_ptr<at::ObserverContext> observe_operator(const at::RecordFunction& call) {
  std::vector<const TensorImpl*> tensors;
  for (const IValue& input : call.inputs()) {
    if (input.isTensor()) tensors.push_back(input.unsafeToTensorImpl());
    if (input.isTensorList()) {
      for (const IValue& member : input.toListRef()) tensors.push_back(member.unsafeToTensorImpl());
    }
  }
  if (std::ranges::any_of(tensors, [](auto* tensor) { return tensor->is_cuda(); })) return nullptr;
  for (const TensorImpl* tensor : tensors) {
    if (!tensor->has_storage() || tensor->is_python_dispatch() || !tensor->is_cpu() || !tensor->numel()) continue;
    auto address = reinterpret_cast<uintptr_t>(tensor->unsafe_storage().data());
    if (!address || !overlaps_pinned(address, 1)) continue;
    int64_t extent = 1;
    for (int64_t dim = 0; dim < tensor->dim(); dim++) extent += (tensor->size(dim) - 1) * tensor->stride(dim);
    python.host_access(call.name(), reinterpret_cast<uintptr_t>(tensor->data()), extent * tensor->itemsize());
  }
  return nullptr;
}

}  // namespace

// What driver.py calls.
extern "C" {

void configure(int devices, const Callbacks* callbacks) {
  device_count = devices;
  python = *callbacks;
}

void start() {
  started = true;
  at::globalContext().lazyInitDevice(kCUDA);  // Until then torch takes no memory for pinned.
  auto observer = at::RecordFunctionCallback(observe_operator);
  at::addGlobalCallback(observer.needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

// CUDA's own function, with its code for "not initialised".
int cuDeviceGetCount(int* count) {
  *count = device_count;
  return started ? 0 : 3;
}

int get_device() { return current_device; }

int64_t get_stream() { return current_stream; }

bool pin(uintptr_t start, size_t size) {
  if (overlaps_pinned(start, size)) return false;
  std::lock_guard lock(pinned_mutex);
  return pinned.emplace(start, start + size).second;
}

bool unpin(uintptr_t start) {
  std::lock_guard lock(pinned_mutex);
  return pinned.erase(start);
}

// Marks host memory as that of GPU `index`, or with -1 as the host's again.
void label_storage(StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(index < 0 ? Device(kCPU) : Device(kCUDA, index));
}

// Makes a host tensor, which nothing else uses yet, a tensor of GPU `index`.
void label_tensor(TensorImpl* tensor, int index) {
  struct Fields : TensorImpl {
    static auto device() { return &Fields::device_opt_; }
  };
  label_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), index);
  tensor->_change_backend_component_keys(Device(kCUDA, index));
  tensor->*Fields::device() = Device(kCUDA, index);
}

}  // extern "C"

namespace at {

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    void* memory = alloc_cpu(size);
    if (memory) pin(reinterpret_cast<uintptr_t>(memory), size);
    return {memory, memory, &release, Device(kCPU)};
  }
  static void release(void* memory) {
    unpin(reinterpret_cast<uintptr_t>(memory));
    free_cpu(memory);
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return started; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool isPinnedPtr(const void* data) const override { return overlaps_pinned(reinterpret_cast<uintptr_t>(data), 1); }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
