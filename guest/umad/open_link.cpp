// libmadtun-umad.so: each of the process's VFs is a device.
#include "guest/tunnel_link.hpp"
#include "guest/vf_sockets.hpp"

namespace madtun {

std::vector<std::string> list_link_addresses() { return list_vf_sockets(); }
std::unique_ptr<Link> open_link(const std::string& address) { return open_vf_link(address); }

}  // namespace madtun
