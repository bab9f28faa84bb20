// The physical adapter, through libibverbs. librdmacm has loaded that already.
#include <bit>
#include <cerrno>

#include "guest/rdmacm/adapter.hpp"
#include "mad/text.hpp"
#include "mad/time.hpp"
#include "os/fd.hpp"
#include "tunnel/verbs/verbs_library.hpp"

namespace madtun::rdmacm {
namespace {

// The active MTU can change. It is cached to save a system call for each connection.
constexpr Duration kMtuLifetime = 1s;

using Context = std::unique_ptr<ibv_context, int (*)(ibv_context*)>;

// Returns null if the installed libibverbs lacks the function.
template <class Function>
Function* find_verbs_function(const char* name, const char* version) {
  void* const library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<Function*>(dlvsym != nullptr ? dlvsym(library, name, version)
                                                       : dlsym(library, name));
}

// Several devices may have the same GUID. Opens the first that the guest has permission for.
Context open_context(Guid node_guid) {
  const VerbsLibrary& library = get_verbs();
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(library.get_device_list(nullptr),
                                                                  library.free_device_list);
  for (ibv_device** device = list.get(); device != nullptr && *device != nullptr; ++device) {
    if (std::bit_cast<Guid>(library.get_device_guid(*device)) != node_guid) continue;
    Context context(library.open_device(*device), library.close_device);
    if (context) return context;
  }
  throw std::runtime_error("cannot open a uverbs device with node GUID " + to_string(node_guid));
}

// The inline ibv_query_device_ex() would link this library against libibverbs.
bool query_flush_support(ibv_context* context) {
  constexpr uint64_t kFlushCapabilities = uint64_t{3} << 38;  // FLUSH_GLOBAL and FLUSH_PERSISTENT.
  const verbs_context* const operations = verbs_get_ctx_op(context, query_device_ex);
  ibv_device_attr_ex device{};
  return operations != nullptr &&
         operations->query_device_ex(context, nullptr, &device, sizeof device) == 0 &&
         (device.device_cap_flags_ex & kFlushCapabilities) != 0;
}

class VerbsAdapter : public PhysicalAdapter {
 public:
  explicit VerbsAdapter(const PhysicalPort& port)
      : context_(open_context(port.node_guid)),
        pd_(get_verbs().alloc_pd(context_.get()), get_verbs().dealloc_pd),
        port_number_(port.number) {
    if (!pd_) throw_errno("ibv_alloc_pd");
    auto* const get_device_index =
        find_verbs_function<int(ibv_device*)>("ibv_get_device_index", "IBVERBS_1.9");
    auto* const query_device =
        find_verbs_function<int(ibv_context*, ibv_device_attr*)>("ibv_query_device", "IBVERBS_1.1");
    ibv_device_attr device{};
    if (query_device == nullptr || query_device(context_.get(), &device) != 0 ||
        !read_port_attributes()) {
      throw std::runtime_error("cannot query uverbs port " + std::to_string(port_number_));
    }
    attributes_.ack_delay = device.local_ca_ack_delay & 31;
    attributes_.supports_flush = query_flush_support(context_.get());
    // With -1, librdmacm matches by the GUID alone.
    attributes_.device_index =
        get_device_index != nullptr ? get_device_index(context_->device) : -1;
  }

  AdapterAttributes get_attributes() override {
    // The query fails after a device reset, which also changes the device index.
    if (Clock::now() >= mtu_expiry_ && !read_port_attributes()) attributes_.device_index = -1;
    return attributes_;
  }

  // To create an address handle, the kernel resolves the route and the neighbour as its CM does.
  int resolve_neighbor(const NeighborQuery& query) const override {
    ibv_ah_attr attributes{.grh = {.dgid = std::bit_cast<ibv_gid>(query.destination),
                                   .sgid_index = query.source.value(),
                                   .hop_limit = 1},
                           .is_global = 1,
                           .port_num = port_number_};
    if (ibv_ah* const handle = get_verbs().create_ah(pd_.get(), &attributes)) {
      get_verbs().destroy_ah(handle);
      return 0;
    }
    // Any other error concerns the address handle, which the program may not need.
    return errno == ETIMEDOUT || errno == ENETUNREACH || errno == EHOSTUNREACH ? errno : 0;
  }

 private:
  bool read_port_attributes() {
    mtu_expiry_ = Clock::now() + kMtuLifetime;
    ibv_port_attr port{};
    if (get_verbs().query_port(context_.get(), port_number_, &port) != 0) return false;
    attributes_.active_mtu = static_cast<uint8_t>(port.active_mtu);
    attributes_.is_grh_required = (port.flags & IBV_QPF_GRH_REQUIRED) != 0;
    return true;
  }

  Context context_;
  std::unique_ptr<ibv_pd, int (*)(ibv_pd*)> pd_;
  uint8_t port_number_;
  AdapterAttributes attributes_;
  Time mtu_expiry_;
};

}  // namespace

std::unique_ptr<PhysicalAdapter> open_adapter(const PhysicalPort& port) {
  return std::make_unique<VerbsAdapter>(port);
}

}  // namespace madtun::rdmacm
