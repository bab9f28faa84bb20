#include "daemon/api/control_server.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "daemon/api/requests.hpp"

namespace madtun {

static Failure make_size_failure(const char* part, size_t limit) {
  return {Failure::kInvalid, std::string("the request is too long: its ") + part +
                                 " exceeds the limit of " + std::to_string(limit) + " bytes"};
}

// Like recv(), but reports end-of-file if the data has a descriptor attached. Receiving it would
// close that descriptor, which can block; see AsyncCloser.
static ssize_t receive_without_descriptors(const Fd& socket, std::span<char> buffer) {
  iovec data{buffer.data(), buffer.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  const ssize_t size = recvmsg(socket.get(), &message, MSG_PEEK);
  if (size <= 0) return size;
  return (message.msg_flags & MSG_CTRUNC) != 0 ? 0 : recv(socket.get(), buffer.data(), size, 0);
}

static void require_below_limit(ptrdiff_t count, size_t limit, const std::string& description) {
  if (std::cmp_less(count, limit)) return;
  throw Failure(Failure::kBusy,
                "too many " + description + " (limit " + std::to_string(limit) + ")");
}

struct RoleServer::ClientSocket final : ControlConnection {
  explicit ClientSocket(RoleServer& owner) : server(owner) {}

  size_t get_unsent_size() const { return output.size() - sent_bytes; }
  Fd duplicate_socket() const override {
    return {fcntl(socket.get(), F_DUPFD_CLOEXEC, 0), "cannot duplicate the control socket"};
  }
  void send_final_line(std::string line) override {
    queue_output(std::move(line));
    is_closing = true;
  }
  // A response can be megabytes long, so it is not copied here, and not shifted during sending.
  void queue_output(std::string line) {
    if (get_unsent_size() == 0) progress_time = Clock::now();
    output.erase(0, std::exchange(sent_bytes, 0));
    output = output.empty() ? std::move(line) : std::move(output) + line;
    source.watch_writable(true);
    update_buffered_bytes();
  }
  // The limit is enforced on a timer, because the caller may be iterating over clients.
  void update_buffered_bytes() {
    if (get_unsent_size() == 0) {
      std::string().swap(output);
      sent_bytes = 0;
    }
    const size_t new_bytes = output.empty() ? 0 : output.capacity();
    server.buffered_bytes_ += new_bytes - std::exchange(buffered_bytes, new_bytes);
    if (server.buffered_bytes_ > kMaxBufferedBytes)
      server.buffer_limit_timer_.set_deadline(Clock::now());
  }
  // True if the server waits for the client to send its request or to read its response.
  bool is_blocking() const { return input_state != InputState::complete || is_closing; }

  RoleServer& server;
  Fd socket;
  EventLoop::Source source, request_timer;
  enum class InputState : uint8_t { line, body, complete } input_state = InputState::line;
  std::string request_line, output;
  Json request;
  size_t body_size = 0;
  size_t received_bytes = 0;
  size_t sent_bytes = 0;  // The offset of the unsent part of `output`.
  size_t buffered_bytes = 0;
  Time progress_time = Clock::now();  // Of the last transfer, or when `output` became non-empty.
  std::optional<OwnerId> owner_id;    // Set for an owner that is admitted.
  bool is_trace = false;
  bool is_wait = false;
  bool is_closing = false;
};

ControlServer::ControlServer(EventLoop& loop, Daemon& daemon)
    : control_(loop, daemon, ClientRole::control),
      monitor_(loop, daemon, ClientRole::monitor),
      owner_(loop, daemon, ClientRole::owner) {
  daemon.get_change_queue().set_control_socket_handler([this](ClientRole role) {
    std::array{&control_, &monitor_, &owner_}[std::to_underlying(role)]->recreate_socket();
  });
}

RoleServer::RoleServer(EventLoop& loop, Daemon& daemon, ClientRole role)
    : loop_(loop),
      daemon_(daemon),
      role_(role),
      query_worker_(loop, "reader"),
      listener_(get_control_socket_path(daemon.get_config().runtime_dir, role),
                role == ClientRole::owner ? 0666 : 0600),
      accept_source_(loop.add_io_source(listener_.get_fd(), [this] { accept_client(); })),
      resume_timer_(loop.add_timer([this] { accept_source_.set_enabled(true); })),
      buffer_limit_timer_(loop.add_timer([this] { enforce_buffer_limit(); })) {}

void RoleServer::recreate_socket() {
  Fd old_fd = listener_.recreate_socket();
  accept_source_.set_fd(listener_.get_fd());
  closer_.close(std::move(old_fd));
}

void RoleServer::remove_client(Clients::iterator client) {
  buffered_bytes_ -= (*client)->buffered_bytes;
  Fd socket = std::move((*client)->socket);
  clients_.erase(client);
  closer_.close(std::move(socket));
}

void RoleServer::evict_stalled_client() {
  const Time threshold = Clock::now() - kStallTimeout;
  const auto stalled = std::ranges::find_if(clients_, [&](const auto& client) {
    return client->is_blocking() && client->progress_time < threshold;
  });
  if (stalled != clients_.end()) remove_client(stalled);
}

// Disconnects the clients that have not read for the longest time. One client always remains, so
// that a response of any size can be delivered.
void RoleServer::enforce_buffer_limit() {
  std::vector<Clients::iterator> candidates;
  for (auto it = clients_.begin(); it != clients_.end(); ++it) {
    if ((*it)->buffered_bytes != 0) candidates.push_back(it);
  }
  std::ranges::sort(candidates, {}, [](Clients::iterator it) { return (*it)->progress_time; });
  for (const Clients::iterator candidate : candidates) {
    if (buffered_bytes_ - (*candidates.back())->buffered_bytes <= kMaxBufferedBytes) return;
    remove_client(candidate);
  }
}

bool RoleServer::has_free_slot() {
  const size_t used_count = std::ranges::count(clients_, false, &ClientSocket::is_wait);
  return used_count + closer_.count_pending() <
         (role_ == ClientRole::owner ? DescriptorBudget::kMaxOwnerClients : kMaxClients);
}

void RoleServer::admit_owner(ClientSocket& client) {
  auto [owner_id, scope] =
      owner_access_.authorise_peer(daemon_.get_config(), client.socket, client.credentials);
  require_below_limit(std::ranges::count(clients_, owner_id, &ClientSocket::owner_id),
                      DescriptorBudget::kMaxClientsPerOwner, "connections of this owner are open");
  client.owner_id = owner_id;
  client.scope = std::move(scope);
}

void RoleServer::accept_client() {
  if (role_ == ClientRole::owner) {
    if (!owner_accept_limiter_.is_allowed(Clock::now())) {
      accept_source_.set_enabled(false);
      return resume_timer_.set_deadline(owner_accept_limiter_.get_next_allowed_time());
    }
    owner_accept_limiter_.charge(Duration(1s) / kOwnerAcceptsPerSecond, Clock::now());
  }
  if (!has_free_slot()) evict_stalled_client();
  Fd socket = listener_.accept(has_free_slot());
  if (!socket) {
    accept_source_.set_enabled(false);
    return resume_timer_.set_deadline(listener_.get_resume_time());
  }
  const auto it = clients_.insert(clients_.end(), std::make_shared<ClientSocket>(*this));
  ClientSocket& client = **it;
  client.role = role_;
  client.credentials = get_peer_credentials(socket);
  client.socket = std::move(socket);
  client.source = loop_.add_io_source(client.socket.get(), [this, it] {
    if (!handle_io(*it)) remove_client(it);
  });
  client.request_timer = loop_.add_timer([this, it] { remove_client(it); });
  client.request_timer.set_deadline(Clock::now() + kRequestTimeout);
  if (role_ != ClientRole::owner) return;
  try {
    admit_owner(client);
  } catch (const Failure& failure) {
    client.input_state = ClientSocket::InputState::complete;  // Its request is discarded.
    client.send_final_line(make_error_line(failure));
  }
}

bool RoleServer::handle_io(const std::shared_ptr<ClientSocket>& client) {
  std::array<char, 4096> buffer;
  const ssize_t size = receive_without_descriptors(client->socket, buffer);
  if (size == 0 || (size < 0 && errno != EAGAIN)) return false;
  // Input after the request is discarded, and an owner must not occupy this thread with that.
  client->received_bytes += std::max<ssize_t>(size, 0);
  if (role_ == ClientRole::owner && client->received_bytes > 2 * kMaxOwnerRequestSize) return false;
  if (size > 0) handle_input(client, {buffer.data(), static_cast<size_t>(size)});

  const ssize_t send_result = send(client->socket.get(), &client->output[client->sent_bytes],
                                   client->get_unsent_size(), MSG_NOSIGNAL);
  if (send_result < 0 && errno != EAGAIN) return false;
  client->sent_bytes += std::max<ssize_t>(send_result, 0);
  if (send_result > 0) client->progress_time = Clock::now();
  client->update_buffered_bytes();
  client->source.watch_writable(client->get_unsent_size() != 0);
  return !client->is_closing || client->get_unsent_size() != 0;
}

void RoleServer::parse_request(ClientSocket& client) const {
  // Copying JSON recurses, so a deeply nested request could overflow the stack.
  const auto limit_depth = [](int depth, Json::parse_event_t, const Json&) {
    constexpr int kMaxDepth = 8;
    if (depth > kMaxDepth)
      throw Failure(Failure::kInvalid, "the request's nesting depth exceeds the limit of " +
                                           std::to_string(kMaxDepth));
    return true;
  };
  client.request = Json::parse(client.request_line, limit_depth);
  // No request with a body is allowed for another role, so those are refused without reading one.
  if (role_ == ClientRole::control && client.request.contains("body_size")) {
    client.body_size = parse_message<size_t>(client.request["body_size"]);
  }
  if (client.body_size > kMaxRequestBody) throw make_size_failure("body", kMaxRequestBody);
  client.body.reserve(client.body_size);
  const std::string command = parse_message<RequestHeader>(client.request).command;
  if (command == VfWaitRequest::kCommand) {
    require_below_limit(std::ranges::count(clients_, true, &ClientSocket::is_wait), kMaxWaits,
                        "commands are waiting for VFs");
    client.is_wait = true;
  } else if (command == TraceRequest::kCommand) {
    const auto is_same_owners_trace = [&](const auto& other) {
      return other->is_trace && other->owner_id == client.owner_id;
    };
    if (role_ == ClientRole::owner) {
      require_below_limit(std::ranges::count_if(clients_, is_same_owners_trace), kMaxTracesPerOwner,
                          "traces of this owner are running");
    }
    require_below_limit(std::ranges::count(clients_, true, &ClientSocket::is_trace), kMaxTraces,
                        "traces are running");
    client.is_trace = true;
  }
}

void RoleServer::handle_input(const std::shared_ptr<ClientSocket>& client, std::string_view input) {
  using InputState = ClientSocket::InputState;
  try {
    if (client->input_state == InputState::line) {
      const size_t end = input.find('\n');
      client->request_line += input.substr(0, end);
      const size_t max_size = role_ == ClientRole::owner ? kMaxOwnerRequestSize : kMaxRequestSize;
      if (client->request_line.size() >= max_size) throw make_size_failure("line", max_size);
      if (end == input.npos) return;
      input.remove_prefix(end + 1);
      parse_request(*client);
      client->input_state = InputState::body;
    }
    if (client->input_state == InputState::complete) return;
    client->progress_time = Clock::now();
    client->body += input.substr(0, client->body_size - client->body.size());
    if (client->body.size() < client->body_size) return;
    client->request_timer.set_deadline(kNever);
    dispatch_request(daemon_, query_worker_, client->request, client);
  } catch (const Json::exception& error) {
    const std::string reason = error.what();
    client->send_final_line(
        make_error_line(Failure(Failure::kInvalid, "the request is malformed: " + reason)));
  } catch (const std::runtime_error& error) {
    client->send_final_line(make_error_line(error));
  }
  client->input_state = InputState::complete;
}

}  // namespace madtun
