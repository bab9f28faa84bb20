// The libibumad calls on an open port. Each follows libibumad's error convention for that call.
#include <algorithm>
#include <cstring>

#include "guest/umad/process.hpp"
#include "mad/umad_address.hpp"

using namespace madtun;

namespace {

struct Buffer {
  ib_user_mad* umad;
  int* length;
};

int copy_delivery(const Delivery& delivery, void* context) {
  const auto [umad, length] = *static_cast<Buffer*>(context);
  const Bytes mad = delivery.packet.mad.bytes();
  const auto capacity = static_cast<size_t>(std::exchange(*length, static_cast<int>(mad.size())));
  if (capacity < std::min(mad.size(), kMadSize)) return -EINVAL;

  umad->agent_id = delivery.agent;
  umad->status = delivery.status;
  umad->timeout_ms = umad->retries = 0;
  umad->length = static_cast<uint32_t>(sizeof *umad + mad.size());
  umad->addr = to_umad(delivery.packet.address);
  // If the buffer is too small, it receives the first segment and the message stays queued.
  std::memcpy(umad_get_mad(umad), mad.data(), capacity < mad.size() ? kMadSize : mad.size());
  return capacity < mad.size() ? -ENOSPC : static_cast<int>(delivery.agent);
}

// libibumad's transfers clear errno, and are cancellation points even if they do not block.
void begin_transfer() {
  pthread_testcancel();
  errno = 0;
}

// A thread may be cancelled in poll(), so this frame must have no destructors.
int receive(int fd, int timeout_ms, Device::CopyCallback copy_out, void* context) {
  static_assert(std::is_trivially_destructible_v<Device::WaitState>);
  begin_transfer();
  for (Device::WaitState wait;;) {
    const int result = call_device(fd, [&](Device& device) {
      return device.try_receive(fd, timeout_ms, wait, copy_out, context);
    });
    if (result != Device::kWouldBlock) return result;
    if (poll(wait.fds.data(), wait.fds.size(), wait.timeout_ms) < 0) return -EIO;
  }
}

int add_agent(int fd, int mgmt_class, int version, uint32_t oui, uint8_t rmpp_version,
              const void* method_mask) {
  return call_device(fd, [&](Device& device) {
    if (rmpp_version > UMAD_RMPP_VERSION) return -EINVAL;
    Registration registration{{static_cast<uint8_t>(mgmt_class), static_cast<uint8_t>(version)}};
    AgentKey& key = registration.agent_key;
    if (has_oui(key.mgmt_class)) key.oui = decltype(key.oui)(oui);
    if (method_mask != nullptr && key.mgmt_class != 0) {
      std::array<uint64_t, 2> mask_words{};
      std::memcpy(mask_words.data(), method_mask, sizeof mask_words);
      registration.methods = {mask_words[0], mask_words[1]};
    }
    return device.add_agent(fd, registration, rmpp_version != 0);
  });
}

}  // namespace

MADTUN_EXPORT int umad_register(int portid, int mgmt_class, int mgmt_version, uint8_t rmpp_version,
                                long method_mask[16 / sizeof(long)]) {
  const int agent =
      add_agent(portid, mgmt_class, mgmt_version, UMAD_OPENIB_OUI, rmpp_version, method_mask);
  return agent < 0 ? -EPERM : agent;
}

MADTUN_EXPORT int umad_register_oui(int portid, int mgmt_class, uint8_t rmpp_version,
                                    uint8_t oui[3], long method_mask[16 / sizeof(long)]) {
  if (mgmt_class > UINT8_MAX || !has_oui(static_cast<uint8_t>(mgmt_class))) return -EINVAL;
  const int agent = add_agent(portid, mgmt_class, 1, oui[0] << 16 | oui[1] << 8 | oui[2],
                              rmpp_version, method_mask);
  return agent < 0 ? -EPERM : agent;
}

MADTUN_EXPORT int umad_register2(int port_fd, umad_reg_attr* attr, uint32_t* agent_id) {
  if (attr == nullptr || agent_id == nullptr) return EINVAL;
  if (has_oui(attr->mgmt_class) && attr->oui > 0xffffff) return EINVAL;
  // The tunnel carries reassembled messages, so UMAD_USER_RMPP is unsupported. On this error,
  // libibumad returns the supported flags, and here there are none.
  if (attr->flags != 0) {
    attr->flags = 0;
    return EINVAL;
  }
  const int agent = add_agent(port_fd, attr->mgmt_class, attr->mgmt_class_version, attr->oui,
                              attr->rmpp_version, attr->method_mask);
  if (agent < 0) return -agent;
  *agent_id = agent;
  return 0;
}

MADTUN_EXPORT int umad_unregister(int portid, int agentid) {
  return std::max(-1, call_device(portid, [&](Device& device) {
    return device.remove_agent(portid, agentid);
  }));
}

MADTUN_EXPORT int umad_send(int portid, int agentid, void* umad, int length, int timeout_ms,
                            int retries) {
  begin_transfer();
  const int result = call_device(portid, [&](Device& device) {
    if (umad == nullptr || length < 0) return -EINVAL;
    auto& header = *static_cast<ib_user_mad*>(umad);
    header.agent_id = agentid;
    header.timeout_ms = timeout_ms;
    header.retries = retries;
    GuestPacket packet{
        from_umad<GuestAddress>(header.addr), Milliseconds(header.timeout_ms),
        Mad({static_cast<const uint8_t*>(umad_get_mad(umad)), static_cast<size_t>(length)})};
    return device.send(portid, agentid, packet, header.retries);
  });
  return result < 0 ? -EIO : 0;
}

MADTUN_EXPORT int umad_recv(int portid, void* umad, int* length, int timeout_ms) {
  if (umad == nullptr || length == nullptr || *length < 0) return -(errno = EINVAL);
  Buffer buffer{static_cast<ib_user_mad*>(umad), length};
  const int result = receive(portid, timeout_ms, copy_delivery, &buffer);
  return result == -ETIMEDOUT && timeout_ms == 0 ? -(errno = EAGAIN) : result;
}

MADTUN_EXPORT int umad_poll(int portid, int timeout_ms) {
  return receive(portid, timeout_ms, nullptr, nullptr);
}

MADTUN_EXPORT int umad_get_fd(int portid) {
  return call_device(portid, [&](Device& device) { return device.expose_fd(portid); });
}
