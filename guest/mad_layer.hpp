// A user-space equivalent of the kernel's MAD layer (ib_mad and ib_umad) for one process.
//
// A program opens a port, which is a File here, and registers agents on it. An agent with a method
// mask receives the matching requests of its class. Masks must not overlap. A Get or Set that
// matches no agent gets a response with the status "unsupported".
//
// Responses are matched to agents by TID. As in the kernel, the upper half of a request's TID is
// replaced with its agent's hi_tid. A request with a timeout is stored until its response arrives,
// and is retransmitted while retries remain. After that, its header is delivered with ETIMEDOUT. A
// response that matches no stored request is dropped.
//
// A link may limit an agent's outstanding requests. Further requests are queued in the agent's
// backlog, and their timeouts start when they are sent.
//
// This class does no I/O and takes no lock; Device does both.
#pragma once

#include <boost/circular_buffer.hpp>
#include <tsl/robin_map.h>

#include <list>
#include <map>
#include <optional>

#include "guest/link.hpp"

namespace madtun {

struct Delivery {
  uint32_t agent = 0;
  int status = 0;  // ETIMEDOUT for a request that got no response.
  GuestPacket packet;
};

class MadLayer : public Link::Receiver {
 public:
  static constexpr size_t kMaxAgents = 32;
  static constexpr size_t kMaxQueued = 200'000;

  struct Agent {
    Registration registration;
    bool uses_rmpp = false;
    uint16_t hi_tid = 0;
    size_t max_outstanding = 0;
    size_t outstanding_count = 0;
    std::list<uint64_t> backlog;  // Keys of requests_.
  };

  // An open port. It must not be moved between the first add_agent() and close().
  struct File {
    std::array<std::optional<Agent>, kMaxAgents> agents;
    boost::circular_buffer<Delivery> queue{0};  // It grows when full.
  };

  // Sets the link, and registers every listening agent on it. A forked child calls it again.
  void set_link(Link& link);

  // These return a negative errno if they fail.
  int add_agent(File& file, const Registration& registration, bool uses_rmpp);
  int remove_agent(File& file, uint32_t agent);
  int send(File& file, uint32_t agent, GuestPacket& packet, uint32_t retry_count, Time now);

  void close(File& file);
  void discard_requests();
  void on_receive(GuestPacket& packet) override;
  void run_expired_timers(Time now);
  Time get_next_deadline() const { return next_deadline_; }

 private:
  struct AgentRef {
    File* file;
    uint32_t agent;
    Agent& get_agent() const { return *file->agents[agent]; }
  };
  struct Request {
    Request(AgentRef agent, uint32_t retry_count, bool limited, const GuestPacket& request)
        : sender(agent), remaining_retries(retry_count), is_limited(limited), packet(request) {}

    AgentRef sender;
    uint32_t remaining_retries;
    bool is_limited;         // It counts towards its agent's max_outstanding.
    Time deadline = kNever;  // kNever while it is in the backlog.
    GuestPacket packet;
  };

  static void deliver_packet(AgentRef recipient, int status, GuestPacket& packet);
  void on_response(GuestPacket& packet);
  void start_timeout(Request& request, Time now);
  void end_request(uint64_t key);

  Link* link_ = nullptr;
  std::map<uint16_t, AgentRef> agents_;  // By hi_tid.
  uint16_t last_hi_tid_ = 0;
  tsl::robin_map<uint64_t, Request, ScatterHash> requests_;
  // No later than any request's deadline. A Timer for each request would slow a pipelined exchange
  // by a fifth, and almost no request times out, so requests_ is scanned at this time instead.
  Time next_deadline_ = kNever;
};

}  // namespace madtun
