// A MAD that is being routed, with the state that the router has computed for it.
#pragma once

#include "demux/vf/vf.hpp"

namespace madtun {

struct Connection;
enum class SaRequestKind : uint8_t;

// The state that is needed to deliver a response to a guest.
struct Requester {
  VfId vf{};
  AttachmentId attachment{};
  Tid tid;
  GuestAddress address{};
  uint8_t method = 0;
  SaRequestKind sa_kind{};  // Of an SA request. Set during admission.
};

struct Outbound {
  Vf& vf;
  Requester requester;
  Milliseconds timeout;
  Mad& mad;
  Route route{};
  Event event{};
  Connection* connection = nullptr;  // The entry of an admitted CM message. Null for a new request.
};

struct Inbound {
  Route route;  // The route for a response.
  Mad& mad;
  VfId loopback_sender{};  // If a VF of this port is the sender, its ID; `route.pkey` is then its
                           // P_Key.
  Event event{};
};

}  // namespace madtun
