// The target for what any port of a partition can send to the service's IPoIB QP, interleaved with
// guests' requests and with changes of the VFs and the port.
#include "tests/fuzz/fuzz.hpp"
#include "tests/unit/demux/ipoib_host.hpp"

namespace madtun::fuzz {
namespace {

enum class NeighborOperation : uint8_t { datagram, message, resolve, advance, vfs, port, count };

Gid read_ip_address(Input& input) {
  return parse_address(input.read_choice({"192.0.2.10", "fd00::10", "192.0.2.11", "192.0.2.2",
                                          "fd00::2", "0.0.0.0", "::", "ff02::1"}));
}

std::vector<VfPolicy> read_address_vfs(Input& input) {
  std::vector<VfPolicy> vfs{
      make_address_policy("blue", kBlueGuid, kBlue, {"192.0.2.10", "fd00::10"}),
      make_address_policy("red", {}, kRed, {"192.0.2.10"}),
      make_address_policy("other", {}, input.read_choice({kBlue, kRed, Pkey(0x10)}),
                          {"192.0.2.11"})};
  vfs[0].suspended = input.read_one_in(4);
  if (input.read_one_in(4)) vfs[0].addresses.pop_back();
  if (input.read_one_in(4)) vfs.pop_back();
  return vfs;
}

void check_responses(IpoibHost& host) {
  for (const auto& [partition, peer, message] : host.pop_packets()) {
    require(parse_neighbor_message(encode_neighbor_message(message)).has_value(),
            "every sent message is well-formed");
    if (message.type != NeighborMessage::Type::response) continue;
    const Vf* const vf =
        host.harness.get_router().get_vfs().find_by_address(partition, message.address);
    require(vf != nullptr && !vf->policy.suspended && vf->get_gid() == message.link_address.gid,
            "a response has the GID of the VF that has the address in that partition");
  }
}

void receive_datagram(IpoibHost& host, Pkey pkey, Bytes datagram) {
  if (const auto message = parse_neighbor_message(datagram)) host.receive(pkey, *message);
}

void run_neighbor_operation(IpoibHost& host, Input& input) {
  using enum NeighborOperation;
  const Pkey pkey = input.read_choice({kBlue, kRed, kDefault});
  switch (NeighborOperation(input.read_byte() % std::to_underlying(count))) {
    case datagram:
      return receive_datagram(host, pkey, input.read_bytes(input.read_byte()));
    case message: {
      const Guid guid = input.read_choice({kPeerGuid, kPortGuid, kBlueGuid});
      return receive_datagram(host, pkey,
                              encode_neighbor_message({NeighborMessage::Type(input.read_byte() % 3),
                                                       read_ip_address(input),
                                                       {IpoibHost::kPeerQpn, make_alias_gid(guid)},
                                                       read_ip_address(input)}));
    }
    case resolve:
      return void(host.resolve(host.harness.attach(input.read_choice({"blue", "red"})),
                               read_ip_address(input)));
    case advance:
      return host.advance_clock(input.read_byte() * 10ms);
    case vfs:
      return host.harness.configure(read_address_vfs(input));
    default:
      Port new_port = make_test_port();
      std::erase(new_port.pkeys, pkey);
      new_port.pkeys.push_back(input.read_one_in(3) && pkey != kDefault ? Pkey() : pkey);
      new_port.state = input.read_one_in(4) ? LinkState::down : LinkState::active;
      host.harness.is_sm_responding = !input.read_one_in(4);
      host.harness.set_port(new_port);
  }
}

}  // namespace

void fuzz_neighbor(Bytes bytes) {
  Input input(bytes), no_input({});
  IpoibHost host;
  host.harness.configure(read_address_vfs(no_input));
  host.advance_clock(500ms);
  for (int count = 0; count < 64 && !input.empty(); ++count) {
    run_neighbor_operation(host, input);
    check_responses(host);
  }
  host.harness.is_sm_responding = true;
  host.harness.set_port(make_test_port());
  host.harness.configure(read_address_vfs(no_input));
  host.advance_clock(100ms);
  host.harness.advance_clock(40s);
  host.advance_clock(1s);
  for (const Vf* vf : host.harness.get_router().get_vfs().get_all()) {
    require(vf->inactive_reason == InactiveReason::none, "every VF recovers");
  }
  host.harness.configure({});
  require(host.qps.empty(), "no QP outlives its VFs");
  require(host.harness.get_router().get_memory_budget().used_bytes == 0, "all memory is released");
}

Seeds make_neighbor_seeds() {
  Seeds seeds;
  for (const char* address : {"192.0.2.10", "fd00::10"}) {
    for (uint8_t type = 0; type < 3; ++type) {
      const Gid target = parse_address(address);
      const Gid sender = parse_address(is_ipv4(target) ? "192.0.2.2" : "fd00::2");
      const std::string datagram = to_byte_string(encode_neighbor_message(
          {NeighborMessage::Type(type), sender, IpoibHost::kPeerLinkAddress, target}));
      seeds.push_back(std::string(2, '\0') + static_cast<char>(datagram.size()) + datagram);
    }
  }
  return seeds;
}

}  // namespace madtun::fuzz
