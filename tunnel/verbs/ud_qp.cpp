#include "tunnel/verbs/ud_qp.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/ip.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "mad/text.hpp"
#include "os/mapping.hpp"
#include "tunnel/verbs/verbs_library.hpp"

namespace madtun {
namespace {

constexpr int kPollBatch = 64;
constexpr Duration kRetryInterval = 100ms;
constexpr Duration kDrainTimeout = 10ms;

template <class T>
using VerbsPointer = std::unique_ptr<T, int (*)(T*)>;

template <class T>
VerbsPointer<T> make_owned(T* object, int (*destroy)(T*), const char* operation) {
  if (object == nullptr) throw_errno(std::string("cannot ") + operation);
  return {object, destroy};
}

VerbsPointer<ibv_context> open_device(Guid node_guid) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(
      get_verbs().get_device_list(&count), get_verbs().free_device_list);
  for (ibv_device* device : std::span(devices.get(), devices ? count : 0)) {
    if (std::bit_cast<Guid>(get_verbs().get_device_guid(device)) != node_guid) continue;
    return make_owned(get_verbs().open_device(device), get_verbs().close_device,
                      "open the verbs device");
  }
  throw std::runtime_error("libibverbs lists no device with node GUID " + to_string(node_guid));
}

// A GID can have two table entries; the RoCE v2 entry is preferred.
std::optional<uint8_t> find_gid_index(ibv_context* context, const QpAttributes& attributes) {
  std::vector<ibv_gid_entry> entries;
  ssize_t count = -EINVAL;
  for (size_t capacity = 64; count == -EINVAL && capacity <= 16384; capacity *= 4) {
    entries.resize(capacity);
    count =
        get_verbs().query_gid_table(context, entries.data(), capacity, 0, sizeof(ibv_gid_entry));
  }
  std::optional<uint8_t> index;
  for (const ibv_gid_entry& entry : std::span(entries).first(std::max<ssize_t>(count, 0))) {
    if (entry.port_num != attributes.port || entry.gid_index > UINT8_MAX) continue;
    if (std::bit_cast<Gid>(entry.gid) != attributes.gid) continue;
    index = static_cast<uint8_t>(entry.gid_index);
    if (entry.gid_type != IBV_GID_TYPE_ROCE_V1) break;
  }
  return index;
}

// Over IPv4, the last 20 bytes of the GRH buffer are the IP header, and the others are undefined.
bool has_source_gid(const uint8_t* grh, const Gid& gid) {
  const auto address = std::bit_cast<in6_addr>(gid);
  if (std::memcmp(grh + offsetof(ibv_grh, sgid), &address, sizeof address) == 0) return true;
  iphdr ip{};
  std::memcpy(&ip, grh + sizeof(ibv_grh) - sizeof ip, sizeof ip);
  return IN6_IS_ADDR_V4MAPPED(&address) && ip.version == 4 && ip.saddr == address.s6_addr32[3];
}

}  // namespace

// The members are declared in creation order, so the QP is destroyed before its buffers.
struct UdQp::VerbsResources {
  VerbsResources(const QpAttributes& attributes, uint32_t receive_depth, uint32_t send_depth,
                 uint32_t overflow_size)
      : context(open_device(attributes.node_guid)),
        pd(make_owned(get_verbs().alloc_pd(context.get()), get_verbs().dealloc_pd,
                      "create a protection domain")),
        buffers(map_memory<uint8_t>((receive_depth + send_depth) * kBufferSize + overflow_size,
                                    MAP_PRIVATE | MAP_ANONYMOUS)),
        mr(make_owned(get_verbs().reg_mr(pd.get(), buffers.get(), buffers.get_deleter().size,
                                         IBV_ACCESS_LOCAL_WRITE),
                      get_verbs().dereg_mr, "register buffers (see ulimit -l)")),
        channel(make_owned(get_verbs().create_comp_channel(context.get()),
                           get_verbs().destroy_comp_channel, "create a completion channel")),
        // The size is doubled, since completions flushed before a reset may still be queued.
        cq(make_owned(
            get_verbs().create_cq(context.get(), static_cast<int>(2 * (receive_depth + send_depth)),
                                  nullptr, channel.get(), 0),
            get_verbs().destroy_cq, "create a completion queue")) {
    // After a fork, copy-on-write could otherwise remap these pages while the adapter uses them.
    madvise(buffers.get(), buffers.get_deleter().size, MADV_DONTFORK);
    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    ibv_qp_init_attr init_attr{.send_cq = cq.get(),
                               .recv_cq = cq.get(),
                               .cap = {.max_send_wr = send_depth,
                                       .max_recv_wr = receive_depth,
                                       .max_send_sge = 1,
                                       .max_recv_sge = overflow_size != 0 ? 2U : 1U},
                               .qp_type = IBV_QPT_UD,
                               .sq_sig_all = 1};
    qp = make_owned(get_verbs().create_qp(pd.get(), &init_attr), get_verbs().destroy_qp,
                    "create a queue pair");
  }
  VerbsResources(const VerbsResources&) = delete;
  VerbsResources& operator=(const VerbsResources&) = delete;
  // An attached QP cannot be destroyed.
  ~VerbsResources() {
    for (const auto& [mgid, mlid] : groups) detach_group(mgid, mlid);
  }

  void detach_group(const Gid& mgid, Lid mlid) const {
    const auto gid = std::bit_cast<ibv_gid>(mgid);
    get_verbs().detach_mcast(qp.get(), &gid, mlid.value());
  }

  bool set_qp_state(ibv_qp_state state, ibv_qp_attr qp_attr = {}, int mask = 0) const {
    qp_attr.qp_state = state;
    return get_verbs().modify_qp(qp.get(), &qp_attr, IBV_QP_STATE | mask) == 0;
  }

  VerbsPointer<ibv_context> context;
  VerbsPointer<ibv_pd> pd;
  Mapping<uint8_t> buffers;
  VerbsPointer<ibv_mr> mr;
  VerbsPointer<ibv_comp_channel> channel;
  VerbsPointer<ibv_cq> cq;
  VerbsPointer<ibv_ah> address{nullptr, nullptr};
  std::map<uint32_t, VerbsPointer<ibv_ah>> slot_addresses;  // Of each slot's last send_to().
  VerbsPointer<ibv_qp> qp{nullptr, nullptr};
  std::map<Gid, Lid> groups;
};

UdQp::UdQp(const QpAttributes& attributes, uint32_t receive_depth, uint32_t send_depth,
           uint32_t overflow_size)
    : attr_(attributes),
      receive_depth_(receive_depth),
      send_depth_(send_depth),
      overflow_size_(overflow_size),
      creator_pid_(getpid()),
      resources_(
          std::make_unique<VerbsResources>(attributes, receive_depth, send_depth, overflow_size)) {
  if (ibv_req_notify_cq(resources_->cq.get(), 0) != 0 || !reset_to_rts()) {
    throw std::runtime_error("cannot move the queue pair to RTS");
  }
}

UdQp::~UdQp() {
  if (getpid() == creator_pid_) {
    drain();
    return;
  }
  // In a forked child the resources belong to the parent, and destroying them would break its
  // tunnel.
  const VerbsResources* const inherited = resources_.release();
  for (const int fd :
       {inherited->channel->fd, inherited->context->async_fd, inherited->context->cmd_fd}) {
    close(fd);
  }
}

uint32_t UdQp::get_number() const { return resources_->qp->qp_num; }

int UdQp::get_fd() const { return resources_->channel->fd; }

uint8_t* UdQp::get_buffer(uint32_t slot) const {
  return resources_->buffers.get() + slot * kBufferSize;
}

bool UdQp::reset_to_rts() {
  ++generation_;
  posted_receives_ = posted_sends_ = 0;
  const ibv_qp_attr init_attr{
      .qkey = attr_.qkey, .pkey_index = attr_.pkey_index, .port_num = attr_.port};
  if (!resources_->set_qp_state(IBV_QPS_RESET) ||
      !resources_->set_qp_state(IBV_QPS_INIT, init_attr,
                                IBV_QP_QKEY | IBV_QP_PKEY_INDEX | IBV_QP_PORT)) {
    return false;
  }
  for (uint32_t slot = 0; slot < receive_depth_; ++slot) {
    if (!post_receive(slot)) return false;
  }
  return resources_->set_qp_state(IBV_QPS_RTR) &&
         resources_->set_qp_state(IBV_QPS_RTS, {}, IBV_QP_SQ_PSN);
}

// Not every driver flushes work requests that were posted after an error, hence kDrainTimeout.
// Destroying the QP reclaims the remaining ones.
void UdQp::drain() {
  if (!resources_->set_qp_state(IBV_QPS_ERR)) return;
  recovery_time_ = Clock::now();
  const Time deadline = recovery_time_ + kDrainTimeout;
  while (posted_receives_ + posted_sends_ != 0) {
    if (poll_completions([](const ReceivedDatagram&) {}) == 0 && Clock::now() > deadline) return;
  }
}

bool UdQp::post_receive(uint32_t slot) {
  const auto make_sge = [this](uint32_t buffer_slot, uint32_t size) {
    return ibv_sge{reinterpret_cast<uintptr_t>(get_buffer(buffer_slot)), size,
                   resources_->mr->lkey};
  };
  std::array sges{make_sge(slot, kBufferSize),
                  make_sge(receive_depth_ + send_depth_, overflow_size_)};
  ibv_recv_wr request{
      .wr_id = make_wr_id(slot), .sg_list = sges.data(), .num_sge = overflow_size_ != 0 ? 2 : 1};
  ibv_recv_wr* bad_request = nullptr;
  if (ibv_post_recv(resources_->qp.get(), &request, &bad_request) != 0) return false;
  ++posted_receives_;
  return true;
}

// ibv_create_ah() can block on neighbour resolution, but not for the port's own address. The old
// handle may be destroyed only when no send is outstanding.
void UdQp::renew_address(Time now) {
  if (posted_sends_ != 0 || now < next_address_renewal_time_) return;
  next_address_renewal_time_ = now + kRetryInterval;
  ibv_port_attr port{};
  if (get_verbs().query_port(resources_->context.get(), attr_.port, &port) != 0) return;
  const std::optional<uint8_t> index = find_gid_index(resources_->context.get(), attr_);
  if (!index || port.state != IBV_PORT_ACTIVE) return;
  ibv_ah_attr ah_attr{
      .grh = {.dgid = std::bit_cast<ibv_gid>(attr_.gid), .sgid_index = *index, .hop_limit = 1},
      .dlid = port.lid,
      .is_global = 1,
      .port_num = attr_.port};
  ibv_ah* const address = get_verbs().create_ah(resources_->pd.get(), &ah_attr);
  if (address == nullptr) return;
  resources_->address = {address, get_verbs().destroy_ah};
  is_address_stale_ = false;
}

void UdQp::set_groups(const std::map<Gid, Lid>& groups) {
  std::erase_if(resources_->groups, [&](const auto& group) {
    const auto it = groups.find(group.first);
    if (it != groups.end() && it->second == group.second) return false;
    resources_->detach_group(group.first, group.second);
    return true;
  });
  for (const auto& [mgid, mlid] : groups) {
    if (resources_->groups.contains(mgid)) continue;
    const auto gid = std::bit_cast<ibv_gid>(mgid);
    errno = get_verbs().attach_mcast(resources_->qp.get(), &gid, mlid.value());
    if (errno != 0) throw_errno("cannot attach the queue pair to the group " + to_string(mgid));
    resources_->groups.emplace(mgid, mlid);
  }
}

bool UdQp::can_send(Bytes payload) const {
  return recovery_time_ == kNever && posted_sends_ < send_depth_ && payload.size() <= kBufferSize;
}

bool UdQp::send(uint32_t destination_qp, Bytes payload, Time now) {
  if (!can_send(payload)) return false;
  if (is_address_stale_) renew_address(now);
  return resources_->address && post_send(resources_->address.get(), destination_qp, payload, now);
}

bool UdQp::send_to(const Peer& destination, Bytes payload, Time now) {
  if (!can_send(payload)) return false;
  ibv_ah_attr ah_attr{.grh = {.dgid = std::bit_cast<ibv_gid>(destination.gid),
                              .flow_label = destination.flow_label,
                              .hop_limit = destination.hop_limit,
                              .traffic_class = destination.traffic_class},
                      .dlid = destination.lid.value(),
                      .sl = destination.sl,
                      .is_global = destination.has_grh,
                      .port_num = attr_.port};
  ibv_ah* const address = get_verbs().create_ah(resources_->pd.get(), &ah_attr);
  if (address == nullptr) return true;
  resources_->slot_addresses.insert_or_assign(
      next_send_index_, VerbsPointer<ibv_ah>(address, get_verbs().destroy_ah));
  return post_send(address, destination.qp, payload, now);
}

bool UdQp::post_send(ibv_ah* address, uint32_t destination_qp, Bytes payload, Time now) {
  const uint32_t slot = receive_depth_ + next_send_index_;
  std::ranges::copy(payload, get_buffer(slot));
  ibv_sge sge{reinterpret_cast<uintptr_t>(get_buffer(slot)), static_cast<uint32_t>(payload.size()),
              resources_->mr->lkey};
  ibv_send_wr request{
      .wr_id = make_wr_id(slot), .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
  request.wr.ud = {address, destination_qp, attr_.qkey};
  ibv_send_wr* bad_request = nullptr;
  if (ibv_post_send(resources_->qp.get(), &request, &bad_request) != 0) {
    recovery_time_ = now;
    return false;
  }
  next_send_index_ = (next_send_index_ + 1) % send_depth_;
  ++posted_sends_;
  return true;
}

void UdQp::handle_completion(const ibv_wc& completion, const Receive& receive) {
  // In a failed completion, only wr_id and status are valid.
  const auto slot = static_cast<uint32_t>(completion.wr_id);
  if (completion.wr_id != make_wr_id(slot)) return;
  const bool is_receive = slot < receive_depth_;
  uint32_t& outstanding_count = is_receive ? posted_receives_ : posted_sends_;
  --outstanding_count;
  if (completion.status != IBV_WC_SUCCESS) {
    recovery_time_ = Time();
    return;
  }
  if (!is_receive) return;

  const size_t size = std::clamp<size_t>(completion.byte_len, sizeof(ibv_grh), kBufferSize);
  const bool has_grh = (completion.wc_flags & IBV_WC_GRH) != 0;
  Peer source{.lid = Lid(completion.slid),
              .qp = completion.src_qp,
              .sl = completion.sl,
              .has_grh = has_grh};
  if (has_grh) {
    std::memcpy(static_cast<void*>(&source.gid), get_buffer(slot) + offsetof(ibv_grh, sgid),
                sizeof(Gid));
    source.hop_limit = UINT8_MAX;
  }
  receive({source, has_grh && has_source_gid(get_buffer(slot), attr_.gid),
           Bytes(get_buffer(slot), size).subspan(sizeof(ibv_grh))});
  if (recovery_time_ == kNever && !post_receive(slot)) recovery_time_ = Time();
}

size_t UdQp::poll_completions(const Receive& receive) {
  std::array<ibv_wc, kPollBatch> completions;
  const int count = std::max(ibv_poll_cq(resources_->cq.get(), kPollBatch, completions.data()), 0);
  for (const ibv_wc& completion : std::span(completions).first(count)) {
    handle_completion(completion, receive);
  }
  return count;
}

bool UdQp::poll(Time now, const Receive& receive) {
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  if (get_verbs().get_cq_event(resources_->channel.get(), &cq, &cq_context) == 0) {
    get_verbs().ack_cq_events(cq, 1);
    ibv_req_notify_cq(cq, 0);
  }
  // Polling `cqe` entries covers every completion from before arming. Later ones raise a new event.
  for (int budget = resources_->cq->cqe; budget > 0; budget -= kPollBatch) {
    if (poll_completions(receive) < kPollBatch) break;
  }
  if (now < recovery_time_) return false;
  invalidate_address();
  recovery_time_ = reset_to_rts() ? kNever : now + kRetryInterval;
  return recovery_time_ == kNever;
}

}  // namespace madtun
