#include "guest/sysfs/device_tree.hpp"

#include <infiniband/umad.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <ranges>

#include "mad/text.hpp"
#include "os/files.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxAttributeSize = 4096;

// Each counter is zero, because a VF carries no data and has no physical link. The physical port's
// counters would reveal other tenants' traffic.
constexpr const char* kCounters[] = {"VL15_dropped",
                                     "excessive_buffer_overrun_errors",
                                     "link_downed",
                                     "link_error_recovery",
                                     "local_link_integrity_errors",
                                     "multicast_rcv_packets",
                                     "multicast_xmit_packets",
                                     "port_rcv_constraint_errors",
                                     "port_rcv_data",
                                     "port_rcv_errors",
                                     "port_rcv_packets",
                                     "port_rcv_remote_physical_errors",
                                     "port_rcv_switch_relay_errors",
                                     "port_xmit_constraint_errors",
                                     "port_xmit_data",
                                     "port_xmit_discards",
                                     "port_xmit_packets",
                                     "port_xmit_wait",
                                     "symbol_error",
                                     "unicast_rcv_packets",
                                     "unicast_xmit_packets"};

std::string format_hex_groups(const auto& value) {
  std::string text = to_hex(to_bytes(value));
  for (size_t index = 4; index < text.size(); index += 5) text.insert(index, 1, ':');
  return text;
}

// Files that are created with the same text are hard links, since each file uses a page of memory.
// write_attribute() replaces a file, so it does not affect the other links.
class AttributeWriter {
 public:
  void write(const fs::path& file, const std::string& text) {
    const auto [first, is_first] = first_files_.try_emplace(text, file);
    if (is_first || link(first->second.c_str(), file.c_str()) < 0) write_attribute(file, text);
  }

 private:
  std::map<std::string, fs::path> first_files_;  // By text.
};

template <class Entry, class Format>
void write_table(const fs::path& directory, std::vector<Entry> entries, Format format) {
  if (entries.empty()) entries.emplace_back();
  AttributeWriter writer;
  for (size_t index = 0; index < entries.size(); ++index) {
    writer.write(directory / std::to_string(index), format(entries[index]));
  }
  for (size_t index = entries.size(); fs::remove(directory / std::to_string(index));) ++index;
}

std::string format_gid_entry(const GidEntry& entry) { return format_hex_groups(entry.gid); }
std::string format_pkey_entry(Pkey pkey) { return to_string(pkey); }

// Returns the non-zero `entries` at their `physical_indexes`, in a table of at least `size`.
template <class Entry>
std::vector<Entry> make_physical_table(const std::vector<Entry>& entries,
                                       const auto& physical_indexes, size_t size, auto is_present) {
  std::vector<Entry> table(size);
  for (const auto& [entry, index] : std::views::zip(entries, physical_indexes)) {
    if (!is_present(entry)) continue;
    table.resize(std::max<size_t>(table.size(), index.value() + 1));
    table[index.value()] = entry;
  }
  return table;
}

// Without the kernel's text, as from an older service, the width is assumed to be 4X if a speed
// fits that.
std::string format_rate(const Port& port) {
  if (!port.rate_text.empty()) return escape_control_characters(port.rate_text);
  constexpr std::pair<int, const char*> kSpeeds[] = {// In units of 100 Mb/s for each lane.
                                                     {25, "SDR"},   {50, "DDR"},  {100, "QDR"},
                                                     {140, "FDR"},  {250, "EDR"}, {500, "HDR"},
                                                     {1000, "NDR"}, {2000, "XDR"}};
  for (const int lane_count : {4, 1, 2, 8, 12}) {
    for (const auto& [lane_rate, name] : kSpeeds) {
      const int rate = lane_count * lane_rate;
      if (rate / 10 != uint16_t{port.gigabits}) continue;
      return std::to_string(rate / 10) + (rate % 10 != 0 ? ".5" : "") + " Gb/sec (" +
             std::to_string(lane_count) + "X " + name + ")";
    }
  }
  return "2.5 Gb/sec (1X SDR)";  // The kernel, too, reports an invalid speed as SDR.
}

std::string format_enum(unsigned value, std::initializer_list<const char*> names) {
  return std::to_string(value) + ": " + (value < names.size() ? names.begin()[value] : "<unknown>");
}

std::string format_link_state(LinkState state) {
  return format_enum(static_cast<unsigned>(state),
                     {"NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"});
}

// Equals the NodeDescription that the VF reads by SMP. A RoCE port has none.
std::string get_node_description(const Adapter& adapter) {
  const SmpData& data = adapter.port.sma.node_description;
  const std::string text(data.begin(), std::ranges::find(data, 0));
  return text.empty() ? adapter.type : escape_control_characters(text);
}

void write_port(const fs::path& directory, const Port& port) {
  const auto write = [&](const fs::path& name, const std::string& text) {
    write_attribute(directory / name, text);
  };
  std::vector<GidEntry> gids = port.gids;
  if (!port.is_roce()) gids = {{port.make_gid(port.guid)}};
  write_table(directory / "gids", gids, format_gid_entry);
  write_table(directory / "gid_attrs/types", gids, [&](const GidEntry& entry) {
    return port.is_roce() && entry.is_roce_v1 == 0 ? "RoCE v2" : "IB/RoCE v1";
  });
  make_directories(directory / "gid_attrs/ndevs");  // The guest has no interface for a GID.
  write_table(directory / "pkeys", port.pkeys, format_pkey_entry);
  AttributeWriter counter_writer;
  for (const char* counter : kCounters) counter_writer.write(directory / "counters" / counter, "0");
  make_directories(directory / "hw_counters");  // Monitors expect it of a device named mlx5_N.
  write(SYS_PORT_LID, format_hex(port.lid.value(), 1));
  write(SYS_PORT_LMC, std::to_string(port.lmc));
  write(SYS_PORT_SMLID, format_hex(port.sm_lid.value(), 1));
  write(SYS_PORT_SMSL, std::to_string(port.sm_sl));
  write(SYS_PORT_RATE, format_rate(port));
  write(SYS_PORT_CAPMASK, format_hex(port.capabilities, 8));
  write(SYS_PORT_LINK_LAYER, port.is_roce() ? "Ethernet" : "InfiniBand");
  write(SYS_PORT_PHY_STATE,
        format_enum(port.physical_state,
                    {"<unknown>", "Sleep", "Polling", "Disabled", "PortConfigurationTraining",
                     "LinkUp", "LinkErrorRecovery", "Phy Test"}));
  // The state is written last, because a program polls it and then reads the other files.
  write(SYS_PORT_STATE, format_link_state(port.state));
}

}  // namespace

// Unlike replace_file(), it does not call fsync: these files need not survive a reboot.
void write_attribute(const fs::path& file, const std::string& text) {
  if (read_file(file, kMaxAttributeSize) == text + '\n') return;
  make_directories(file.parent_path());
  const fs::path temporary_path = file.parent_path() / ".new";
  fs::remove(temporary_path);
  if (!(std::ofstream(temporary_path) << text << '\n' << std::flush)) {
    throw_errno("cannot write " + file.string());
  }
  fs::permissions(temporary_path, fs::perms(0444));
  fs::rename(temporary_path, file);
}

void write_device_tree(const fs::path& directory, const Adapter& adapter) {
  write_attribute(directory / SYS_CA_NODE_GUID, format_hex_groups(adapter.port.node_guid));
  write_attribute(directory / SYS_CA_SYS_GUID, format_hex_groups(adapter.port.system_guid));
  write_attribute(directory / SYS_CA_TYPE, adapter.type);
  write_attribute(directory / SYS_CA_FW_VERS, adapter.firmware);
  write_attribute(directory / SYS_CA_HW_VERS, "0");
  write_attribute(directory / "board_id", "madtun");
  write_attribute(directory / "node_desc", get_node_description(adapter));
  write_port(directory / SYS_CA_PORTS_DIR / std::to_string(adapter.port_number), adapter.port);
  // Written last: libibumad treats a directory with a node type as a complete device.
  write_attribute(directory / SYS_NODE_TYPE, "1: CA");
}

bool VfTree::exists() const {
  std::error_code error_code;
  return fs::exists(get_name_path(), error_code);
}

// The names are validated, because the service writes the files and root builds paths from them.
std::optional<Port> VfTree::read_names() const {
  const auto read_line = [](const fs::path& file) {
    const std::string text = read_file(file, kMaxAttributeSize).value_or("");
    return text.substr(0, text.find('\n'));
  };
  Port port;
  port.device_name = read_line(get_name_path());
  if (!is_device_name(port.device_name)) return std::nullopt;
  const auto physical_port = PortName::parse(read_line(get_physical_port_path()));
  if (physical_port && is_device_name(physical_port->device)) {
    port.adapter_name = physical_port->device;
    port.physical = {.number = static_cast<uint8_t>(physical_port->number)};
  }
  return port;
}

// libibverbs reads these tables up to the sizes that the adapter reports, and fails on a missing
// file. Containers link to them, so they remain when the VF loses its adapter.
void VfTree::write_verbs_tables(const Port& view) const {
  constexpr size_t kGidTableSize = 256, kPkeyTableSize = 128;
  const bool has_adapter = view.physical && !view.adapter_name.empty();
  if (!has_adapter && !fs::exists(get_verbs_directory())) return;
  const PhysicalPort physical = view.physical.value_or(PhysicalPort());
  write_table(get_verbs_directory() / "gids",
              make_physical_table(view.gids, physical.gid_indexes, kGidTableSize,
                                  [](const GidEntry& entry) { return bool{entry.gid}; }),
              format_gid_entry);
  if (!view.is_roce()) {
    write_table(get_verbs_directory() / "pkeys",
                make_physical_table(view.pkeys, physical.pkey_indexes, kPkeyTableSize,
                                    [](Pkey pkey) { return bool{pkey}; }),
                format_pkey_entry);
  }
  if (!has_adapter) return remove_file(get_physical_port_path());
  write_attribute(get_physical_port_path(),
                  PortName{view.adapter_name, physical.number}.to_string());
}

void VfTree::write(const Port& view) const {
  // The caller creates the directory, because it determines who may read the tree.
  if (!fs::is_directory(get_directory()))
    throw std::runtime_error(get_directory().string() + " is missing");
  const Adapter adapter = make_vf_adapter(view);
  write_device_tree(get_directory(), adapter);
  write_verbs_tables(view);
  write_attribute(get_name_path(), adapter.name);
}

void VfTree::mark_port_down() const {
  std::error_code ignored;
  for (const auto& port : fs::directory_iterator(get_directory() / SYS_CA_PORTS_DIR, ignored)) {
    write_attribute(port.path() / SYS_PORT_STATE, format_link_state(LinkState::down));
  }
}

void VfTree::remove() const {
  std::error_code ignored;
  fs::remove(get_name_path(), ignored);
  fs::remove_all(get_directory(), ignored);
}

}  // namespace madtun
