// The service records of a VF that is removed or replaced, against an SA that can delay a Set.
#include <gtest/gtest.h>

#include <map>
#include <utility>
#include <vector>

#include "demux/sa/records/registrations.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

class ServiceRecordsTest : public testing::Test {
 protected:
  void SetUp() override {
    harness.sa_request_handler = [this](Mad& mad) { return handle_service_request(mad); };
  }

  bool handle_service_request(Mad& mad) {
    if (mad.header().attr_id != ServiceRecord::kAttribute) return false;
    const ServiceRecord service = mad.view<SaMad<ServiceRecord>>().record;
    const uint8_t method = mad.header().method;
    const std::pair<uint64_t, uint16_t> key(service.id, service.pkey.value());
    if (method == UMAD_METHOD_SET) sa_services[key] = service;
    if (method == UMAD_SA_METHOD_DELETE) sa_services.erase(key);
    mad.convert_to_response(Status::ok);
    if (method != UMAD_SA_METHOD_GET_TABLE) return true;
    mad.resize(sizeof(SaHeader));
    mad.view<SaHeader>().attr_offset = sizeof(ServiceRecord) / 8;
    for (const auto& entry : sa_services) mad.append(to_bytes(entry.second));
    return true;
  }

  void send_set(uint64_t service_id, Pkey pkey = kBlue) {
    const ServiceRecord service{.id = service_id, .gid = make_alias_gid(kBlueGuid), .pkey = pkey};
    EXPECT_EQ(harness.send(harness.attach("blue"), make_lid_address(kSmLid),
                           make_sa_request(UMAD_METHOD_SET, ServiceRecord::kIdentity, service)),
              Reason::none);
  }
  void complete_guest_requests() {
    for (RouterTestHarness::SentMad& request : harness.pop_sent_mads()) {
      if (handle_service_request(request.mad))
        harness.inject_from_wire(request.address, request.mad);
    }
  }
  void register_service(uint64_t service_id, Pkey pkey = kBlue) {
    send_set(service_id, pkey);
    complete_guest_requests();
    EXPECT_TRUE(sa_services.contains({service_id, pkey.value()}));
  }
  void expect_active_vf_without_records() {
    harness.advance_clock(10s);
    const Vf& vf = harness.get_vf("blue");
    EXPECT_EQ(vf.inactive_reason, InactiveReason::none);
    EXPECT_TRUE(harness.get_router().get_registrations().find_records(vf.id)->empty());
    EXPECT_TRUE(harness.get_router().save().requests.empty());
    EXPECT_TRUE(sa_services.empty());
    EXPECT_TRUE(harness.is_stored_state_current());
  }

  VfPolicy policy = make_vf_policy("blue", kBlueGuid, {kDefault, kBlue});
  RouterTestHarness harness{{policy}};
  std::map<std::pair<uint64_t, uint16_t>, ServiceRecord> sa_services;
};

TEST_F(ServiceRecordsTest, RemovalDuringResumeLeavesNoRecords) {
  for (uint64_t service_id = 1; service_id <= 20; ++service_id) register_service(service_id);
  policy.suspended = true;
  harness.configure({policy});
  ASSERT_TRUE(sa_services.empty());
  harness.should_sa_ignore = [this](const Mad& mad) {
    if (mad.header().method == UMAD_METHOD_SET && sa_services.size() == 2)
      harness.get_router().configure(harness.port_policy, {}, harness.now);
    return false;
  };
  policy.suspended = false;
  harness.configure({policy});
  harness.advance_clock(10s);
  EXPECT_TRUE(sa_services.empty());
  EXPECT_FALSE(harness.get_router().has_aliases());
}

TEST_F(ServiceRecordsTest, DelayedSetOfRemovedVfDoesNotPassToNewVf) {
  send_set(1);
  harness.configure({});
  harness.configure({policy});
  harness.advance_clock(500ms);
  complete_guest_requests();
  expect_active_vf_without_records();
}

TEST_F(ServiceRecordsTest, RecordsAreDeletedAfterSaHasDroppedAlias) {
  register_service(1);
  Port port = make_test_port();
  port.state = LinkState::down;
  harness.set_port(port);
  harness.sa_guids[1] = {};
  harness.configure({});
  harness.configure({policy});
  harness.set_port(make_test_port());
  expect_active_vf_without_records();
}

TEST_F(ServiceRecordsTest, RecordsAreKeptIfAnotherPortHasGuid) {
  register_service(1);
  harness.remote_guids = {std::exchange(harness.sa_guids[1], {})};
  harness.configure({});
  harness.advance_clock(10s);
  EXPECT_EQ(sa_services.size(), 1U);
  EXPECT_FALSE(harness.get_router().has_aliases());
}

TEST_F(ServiceRecordsTest, NewInstanceInheritsNoRecordOrSubscription) {
  register_service(1);
  const InformInfo subscription{.is_generic = 1, .subscribe = 1, .trap = 66};
  harness.send(harness.attach("blue"), make_lid_address(kSmLid),
               make_sa_request(UMAD_METHOD_SET, 0, subscription));
  const VfId vf_id = harness.get_vf("blue").id;
  ASSERT_EQ(harness.get_router().count_subscriptions(vf_id), 1U);
  send_set(2);
  ++policy.instance;
  harness.configure({policy});
  complete_guest_requests();
  expect_active_vf_without_records();
  EXPECT_EQ(harness.get_router().count_subscriptions(vf_id), 0U);
}

TEST_F(ServiceRecordsTest, StoredPublicRecordOfTenantMovesToItsPartition) {
  policy.sa_is_open = true;
  harness.configure({policy});
  register_service(1, Pkey());
  policy.sa_is_open = false;
  harness.restart({policy});
  harness.advance_clock(1s);
  EXPECT_EQ(sa_services.size(), 1U);
  EXPECT_TRUE(sa_services.contains({1, kBlue.value()}));
  EXPECT_TRUE(harness.is_stored_state_current());
}

}  // namespace
}  // namespace madtun
