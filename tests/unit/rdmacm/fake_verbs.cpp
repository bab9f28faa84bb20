// The test program defines these, so they take precedence over libibverbs for librdmacm.
#include "tests/unit/rdmacm/fake_verbs.hpp"

#include <infiniband/verbs.h>

#include <cerrno>

#include "guest/rdmacm/adapter.hpp"

namespace {

constexpr int kFakeDeviceIndex = 5;
ibv_device fake_device{.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
ibv_device* fake_devices[] = {&fake_device, nullptr};
ibv_context fake_context{.device = &fake_device};
ibv_pd fake_pd{.context = &fake_context};

}  // namespace

#define FAKE extern "C" __attribute__((visibility("default")))

FAKE ibv_device** ibv_get_device_list(int* count) {
  *count = 1;
  return fake_devices;
}
FAKE void ibv_free_device_list(ibv_device** /*list*/) {}
FAKE __be64 ibv_get_device_guid(ibv_device* /*device*/) {
  return std::bit_cast<__be64>(madtun::rdmacm::kFakeAdapterGuid);
}
FAKE int ibv_get_device_index(ibv_device* /*device*/) { return kFakeDeviceIndex; }
FAKE ibv_context* ibv_open_device(ibv_device* /*device*/) { return &fake_context; }
FAKE int ibv_query_device(ibv_context* /*context*/, ibv_device_attr* attributes) {
  *attributes = {.phys_port_cnt = 1};
  return 0;
}
// librdmacm tolerates this failure. The parentheses prevent expansion of the macro of this name.
FAKE int(ibv_query_port)(ibv_context* /*context*/, uint8_t /*port*/,
                         _compat_ibv_port_attr* /*attributes*/) {
  return EOPNOTSUPP;
}
FAKE ibv_pd* ibv_alloc_pd(ibv_context* /*context*/) { return &fake_pd; }
FAKE int ibv_dealloc_pd(ibv_pd* /*pd*/) { return 0; }

namespace madtun::rdmacm {

std::unique_ptr<PhysicalAdapter> open_adapter(const PhysicalPort& /*port*/) {
  struct Fake : PhysicalAdapter {
    AdapterAttributes get_attributes() override { return {kFakeDeviceIndex, IBV_MTU_1024, 15}; }
    int resolve_neighbor(const NeighborQuery& query) const override {
      return query.destination == kAbsentNeighbor ? EHOSTUNREACH : 0;
    }
  };
  return std::make_unique<Fake>();
}

}  // namespace madtun::rdmacm
