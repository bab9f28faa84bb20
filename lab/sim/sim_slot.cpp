#include "lab/sim/sim_slot.hpp"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "mad/smp.hpp"

namespace madtun {

// ibsim's control message, in the host's byte order.
struct SimSlot::Control {
  static constexpr uint32_t kError = 0, kConnect = 1, kDisconnect = 2, kSetIsSm = 9;

  uint32_t magic = 0xdeadbeef;
  uint32_t slot = 0;
  uint32_t type = kError;
  uint32_t length = sizeof(Data);
  Data data{};
};

namespace {

constexpr uint32_t kSlots = 10;
constexpr uint32_t kPidLimit = 1 << 22;
constexpr Duration kSlotTimeout = 10s;
constexpr int kLivenessCheckMs = 100;

struct ClientInfo {
  uint32_t id;  // The client id in the request, the slot in the reply.
  uint32_t qp;
  uint32_t listening;
  std::array<char, 52> node;  // ibsim reads 32.
};

// An abstract name, which to ibsim includes a closing NUL.
class Name {
 public:
  explicit Name(const std::string& text)
      : size_(static_cast<socklen_t>(
            offsetof(sockaddr_un, sun_path) + 2 +
            text.copy(&address_.sun_path[1], sizeof address_.sun_path - 2))) {}
  bool bind(const Fd& socket) const { return ::bind(socket.get(), get(), size_) == 0; }
  bool connect(const Fd& socket) const { return ::connect(socket.get(), get(), size_) == 0; }

 private:
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t size_;
};

// Returns an empty Fd if a running process has bound `name`.
Fd bind_abstract_socket(const std::string& name) {
  Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
  return Name(name).bind(socket) ? std::move(socket) : Fd();
}

// Allocating or freeing a slot and its claim takes two steps, which this lock makes atomic.
Fd lock_simulator(const std::string& simulator) {
  for (const Time deadline = Clock::now() + kSlotTimeout; Clock::now() < deadline;) {
    if (Fd lock = bind_abstract_socket(simulator + ":lock")) return lock;
    std::this_thread::sleep_for(200us);
  }
  throw std::runtime_error("timed out waiting for the simulator's lock");
}

// ibsim frees a listening slot only when a write to it fails. This MAD is addressed to the node's
// listener, and so frees the slot of a killed one. A running listener ignores it.
SimRecord make_liveness_probe() {
  Mad mad =
      Mad::make_request(UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, UMAD_METHOD_SEND, UMAD_SM_ATTR_SM_INFO);
  mad.view<Smp<>>().dr_slid = mad.view<Smp<>>().dr_dlid = kPermissiveLid;
  return encode_records({.peer = {.lid = kPermissiveLid}, .mad = mad}).front();
}

}  // namespace

SimSlot::SimSlot(std::string simulator) : simulator_(std::move(simulator)), owner_(getpid()) {
  for (client_ = owner_;; client_ += kPidLimit) {
    control_ = bind_abstract_socket(simulator_ + ":ctl" + std::to_string(client_));
    data_ = bind_abstract_socket(simulator_ + ":in" + std::to_string(client_));
    if (control_ && data_) break;
    if (errno != EADDRINUSE) throw_errno("bind");
  }
  if (!Name(simulator_ + ":ctl").connect(control_)) throw_errno("no simulator at " + simulator_);
}

std::unique_ptr<SimSlot> SimSlot::open(const std::string& simulator, const std::string& node,
                                       bool listening) {
  const auto attempt = [&](const std::string& node_name, bool listen) {
    std::unique_ptr<SimSlot> slot(new SimSlot(simulator));
    return slot->connect(node_name, listen) ? std::move(slot) : nullptr;
  };
  // ibsim has a single error code, so the cause is found by retrying with fewer requirements.
  for (const Time deadline = Clock::now() + kSlotTimeout; Clock::now() < deadline;) {
    if (auto slot = attempt(node, listening)) return slot;
    if (auto client_slot = attempt(node, false)) {
      if (!listening) return client_slot;
      client_slot->send(make_liveness_probe());
      client_slot->write_some();
      // ibsim polls its sockets round-robin, so after two more replies it has handled the probe.
      for (int round = 0; round < 2; ++round) client_slot->query(Query::node_info);
      client_slot.reset();
      return attempt(node, true);
    }
    if (attempt("", false) && !attempt(node, false)) {
      throw std::runtime_error("the simulator has no node \"" + node + "\"");
    }
    SimSlot(simulator).free_dead_slots();
    std::this_thread::sleep_for(1ms);
  }
  throw std::runtime_error("all ten slots of the simulator are in use");
}

SimSlot::~SimSlot() {
  if (!claim_ || getpid() != owner_) return;  // A forked child must not free the slot.
  try {
    if (is_sm_) set_is_sm(false);
    // ibsim discards the queued datagrams of a client that disconnects.
    for (int queued = 1; ioctl(get_fd(), SIOCOUTQ, &queued) == 0 && queued > 0;)
      query(Query::node_info);
    const Fd lock = lock_simulator(simulator_);
    disconnect(slot_);
    claim_ = Fd();
  } catch (const std::exception&) {  // The simulator has already exited.
  }
}

std::string SimSlot::get_claim_name(uint32_t slot) const {
  return simulator_ + ":slot" + std::to_string(slot);
}

bool SimSlot::call(Control& control) {
  const Time deadline = Clock::now() + kSlotTimeout;
  const auto wait_for_event = [&](short event) {
    for (std::array<pollfd, 2> fds{{{control_.get(), event, 0}, {get_fd(), POLLIN, 0}}};
         fds[0].revents == 0; read_some()) {
      if (::poll(fds.data(), fds.size(), kLivenessCheckMs) != 0) continue;
      // A datagram socket gets no event when its peer closes.
      const Fd probe(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket");
      if (!Name(simulator_ + ":ctl").connect(probe)) throw_errno("the simulator has exited");
      if (Clock::now() > deadline)
        throw std::runtime_error("timed out waiting for the simulator's reply");
    }
  };
  while (::send(control_.get(), &control, sizeof control, 0) < 0) {
    if (errno != EAGAIN) throw_errno("the simulator has exited");
    wait_for_event(POLLOUT);
  }
  wait_for_event(POLLIN);
  if (recv(control_.get(), &control, sizeof control, 0) < 0)
    throw_errno("the simulator has exited");
  return control.type != Control::kError;
}

bool SimSlot::connect(const std::string& node, bool listening) {
  ClientInfo info{.id = client_, .listening = listening ? 1U : 0U};
  node.copy(info.node.data(), 31);
  Control control{.type = Control::kConnect, .data = std::bit_cast<Data>(info)};
  const Fd lock = lock_simulator(simulator_);
  if (!call(control)) return false;
  slot_ = std::bit_cast<ClientInfo>(control.data).id;
  claim_ = bind_abstract_socket(get_claim_name(slot_));
  if (!Name(simulator_ + ":out" + std::to_string(slot_)).connect(data_)) throw_errno("connect");
  return true;
}

void SimSlot::disconnect(uint32_t slot) {
  Control control{.slot = slot, .type = Control::kDisconnect};
  call(control);
}

// Frees every slot whose claim is not bound. Clients of ibsim's own preload bind no claim and would
// be freed too, so this runs only when all slots are in use.
void SimSlot::free_dead_slots() {
  const Fd lock = lock_simulator(simulator_);
  for (uint32_t slot = 0; slot < kSlots; ++slot) {
    if (bind_abstract_socket(get_claim_name(slot))) disconnect(slot);
  }
}

SimSlot::Data SimSlot::query(Query query_type) {
  Control control{.slot = slot_, .type = static_cast<uint32_t>(query_type)};
  call(control);
  return control.data;
}

void SimSlot::set_is_sm(bool is_sm) {
  const int value = is_sm_ = is_sm;
  Control control{.slot = slot_, .type = Control::kSetIsSm};
  std::memcpy(control.data.data(), &value, sizeof value);
  call(control);
}

void SimSlot::write_some() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    if (::send(get_fd(), &unsent_.front(), sizeof(SimRecord), 0) < 0 && errno == EAGAIN) return;
  }
}

void SimSlot::read_some() {
  constexpr size_t kBatch = 16;
  std::array<SimRecord, kBatch> records;
  std::array<iovec, kBatch> buffers{};
  std::array<mmsghdr, kBatch> messages{};
  for (size_t index = 0; index < kBatch; ++index) {
    buffers[index] = {&records[index], sizeof(SimRecord)};
    messages[index].msg_hdr = {.msg_iov = &buffers[index], .msg_iovlen = 1};
  }
  const int count = recvmmsg(get_fd(), messages.data(), kBatch, MSG_DONTWAIT, nullptr);
  if (count > 0) received_.insert(received_.end(), records.begin(), records.begin() + count);
}

}  // namespace madtun
