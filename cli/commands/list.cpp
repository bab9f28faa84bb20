// The commands that print one reply as a table.
#include "cli/command.hpp"
#include "cli/table.hpp"
#include "control/functions.hpp"

namespace madtun {

int run_status(const Invocation& invocation) {
  return invocation.print_reply(StatusRequest(), [](const ServiceStatus& status) {
    Table ports({"PORT", "DEVICE", "NUMBER", "STATE", "GUID", "LID", "SM", "CM", "PKEYS"});
    for (const PortStatus& port : status.ports) {
      ports.add(port.name, port.device, port.number, port.state, port.guid, port.lid, port.sm_lid,
                port.cm, port.pkeys);
    }
    if (!status.ports.empty()) ports.print();  // An owner gets none.
    for (const PortStatus& port : status.ports) {
      if (port.detail) std::println("port {}: {}", port.name, *port.detail);
      if (port.cm_detail && port.cm_detail != port.detail)
        std::println("port {}: {}", port.name, *port.cm_detail);
    }
    if (!status.ports.empty()) std::println();
    Table vfs({"VF", "PORT", "STATE", "GUID", "IN SA", "IN ADAPTER", "PKEYS", "GUESTS", "REASON"});
    for (const VfStatus& vf : status.vfs) {
      vfs.add(vf.name, vf.port, vf.state, vf.guid, vf.sa_confirmed, vf.adapter_holds, vf.pkeys,
              vf.attachments, vf.reason);
    }
    vfs.print();
    for (const VfStatus& vf : status.vfs) {
      if (vf.detail) std::println("vf {}: {}", vf.name, *vf.detail);
    }
  });
}

int run_vf_list(const Invocation& invocation) {
  return invocation.print_reply(VfListRequest(), [](const VfList& list) {
    Table table({"VF", "ORIGIN", "PORT", "STATE", "GUID", "PKEYS", "GUESTS", "REASON"});
    for (const VfStatus& vf : list.vfs) {
      table.add(vf.name, vf.origin, vf.port, vf.state, vf.guid, vf.pkeys, vf.attachments,
                vf.reason);
    }
    table.print();
    for (const VfStatus& vf : list.vfs) {
      if (vf.detail) std::println("vf {} is {}", vf.name, vf.format_state());
    }
  });
}

int run_pci_list(const Invocation& invocation) {
  return invocation.print_reply(PciListRequest(), [](const FunctionList& list) {
    Table table({"VF", "FUNCTION", "INTERFACE", "INDEX", "DRIVER", "IN USE", "GUID", "VLAN",
                 "ENABLED", "MAC"});
    for (const FunctionStatus& row : list.functions) {
      table.add(row.vf, row.address, row.interface, row.index, row.driver, row.in_use, row.guid,
                row.vlan, row.link_enabled, row.mac);
    }
    table.print();
    for (const FunctionStatus& row : list.functions) {
      if (row.fault) std::println("vf {}: {}", row.vf, *row.fault);
    }
  });
}

int run_groups(const Invocation& invocation) {
  return invocation.print_reply(
      GroupsRequest{invocation.get_text("vf")}, [](const GroupList& list) {
        Table table({"VF", "MGID", "MLID", "PKEY", "AS", "STATE"});
        for (const GroupStatus& group : list.groups) {
          table.add(group.vf, group.mgid, group.mlid, group.pkey, group.join_state, group.state);
        }
        table.print();
      });
}

}  // namespace madtun
