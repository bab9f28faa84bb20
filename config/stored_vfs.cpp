#include "config/stored_vfs.hpp"

#include <boost/crc.hpp>
#include <nlohmann/json.hpp>

#include <format>

#include "config/text_limits.hpp"
#include "mad/text.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

using RecordJson = nlohmann::json;  // Its keys are sorted, so equal records have equal text.

constexpr int kVfsFormatVersion = 2;

// Calls visit(key, field) for each field that is stored under its own key.
void visit_identity_fields(auto& identity, auto visit) {
  visit("instance", identity.instance);
  visit("guid", identity.guid);
  visit("guid_assigned", identity.is_guid_assigned);
  visit("suspended", identity.suspended);
  visit("port", identity.port);
  visit("device", identity.device);
  visit("owner", identity.owner);
  visit("pkeys_crc", identity.pkeys_crc);
  visit("absent_since", identity.absent_since);
}

uint32_t compute_record_checksum(const std::string& text) {
  boost::crc_32_type crc;
  crc.process_bytes(text.data(), text.size());
  return crc.checksum();
}

// Either pointer may be null. A field with its default value is omitted.
std::string format_record(const StoredVf* vf, const VfIdentity* identity) {
  RecordJson record{{"name", vf != nullptr ? vf->name : identity->name}};
  if (vf != nullptr) record["settings"] = vf->settings;
  if (vf != nullptr && vf->has_migrated_pkeys) record["migrated_pkeys"] = true;
  if (vf != nullptr && !vf->lease.empty()) record["lease"] = vf->lease;
  if (identity != nullptr) {
    visit_identity_fields(*identity, [&]<class Field>(const char* key, const Field& field) {
      if (field == Field()) return;
      if constexpr (std::same_as<Field, Guid>) {
        record[key] = to_string(field);
      } else {
        record[key] = field;
      }
    });
  }
  const std::string text = record.dump();
  return std::format(R"({{"checksum":{},{})", compute_record_checksum(text), text.substr(1));
}

StoredVf parse_stored_vf(const std::string& name, const RecordJson& record, int version) {
  StoredVf vf =
      escape_stored_vf({name, record.at("settings").get<decltype(StoredVf::settings)>(),
                        record.value("migrated_pkeys", false), record.value("lease", "")});
  if (version == 1 && !vf.settings.contains("gids"))
    vf.has_migrated_pkeys = vf.settings.emplace("pkeys", "0x7fff").second;
  return vf;
}

void parse_record(RecordJson& record, int version, VfRecords& records) {
  const std::string name = escape_control_characters(record.at("name").get<std::string>());
  const auto throw_corrupt = [&](const std::string& reason) {
    throw std::runtime_error("the record of vf " + name.substr(0, 64) + " is corrupt: " + reason);
  };
  if (record.contains("checksum")) {
    const RecordJson checksum = record["checksum"];
    record.erase("checksum");
    if (checksum != compute_record_checksum(record.dump())) throw_corrupt("checksum mismatch");
  }
  VfIdentity identity{.name = name, .is_stored = version == 1 || record.contains("settings")};
  if (identity.is_stored) records.stored.push_back(parse_stored_vf(name, record, version));
  for (const char* key : {"name", "settings", "migrated_pkeys", "lease"}) record.erase(key);
  if (record.empty()) return;
  visit_identity_fields(identity, [&]<class Field>(const char* key, Field& field) {
    if (!record.contains(key)) return;
    const RecordJson& value = record[key];
    if constexpr (std::same_as<Field, Guid>) {
      field = parse_guid(value.get<std::string>()).value_or(Guid());
      if (!field) throw_corrupt(std::format("{} is not a GUID", key));
    } else {
      if (value.is_number_float()) throw_corrupt(std::format("{} is not an integer", key));
      value.get_to(field);
    }
    record.erase(key);
  });
  // A damaged "checksum" key must not disable the check.
  if (!record.empty())
    throw_corrupt("unknown key " + escape_control_characters(record.begin().key().substr(0, 64)));
  records.identities.push_back(std::move(identity));
}

VfRecords parse_record_list(RecordJson& json, int version) {
  VfRecords records;
  for (RecordJson& record : json.at("vfs").get_ref<RecordJson::array_t&>())
    parse_record(record, version, records);
  if (records.stored.size() > kMaxStoredVfs) {
    throw std::runtime_error(
        std::format("{} VFs exceed the limit of {}", records.stored.size(), kMaxStoredVfs));
  }
  std::set<std::string_view> names;
  for (const StoredVf& vf : records.stored) {
    if (!names.insert(vf.name).second)
      throw std::runtime_error("duplicate VF name " + vf.name.substr(0, 64));
  }
  return records;
}

template <class Content>
Content parse_state_file(const std::string& text, Content (*parse_content)(RecordJson&, int)) {
  if (const auto result = check_text_limits(text); !result) {
    throw std::runtime_error(
        std::format("line {}: {}", result.error().line, result.error().description));
  }
  try {
    auto json = RecordJson::parse(text);
    const RecordJson& version = json.at("version");
    if (version != 1 && version != kVfsFormatVersion) {
      throw std::runtime_error(
          std::format("the format is version {}, and this release reads versions 1 to {}",
                      version.get<double>(), kVfsFormatVersion));
    }
    return parse_content(json, version.get<int>());
  } catch (const RecordJson::exception& error) {
    // The library's message starts with an identifier in brackets, and may quote a long token.
    const std::string message = error.what();
    throw std::runtime_error("the JSON is truncated or corrupt, or not in UTF-8: " +
                             message.substr(message.find(']') + 2, 200));
  }
}

}  // namespace

StoredVf escape_stored_vf(const StoredVf& vf) {
  StoredVf escaped{escape_control_characters(vf.name), {}, vf.has_migrated_pkeys, vf.lease};
  for (const auto& [key, text] : vf.settings) {
    escaped.settings[escape_control_characters(key)] =
        escape_control_characters(text, /*keep_tabs=*/true);
  }
  return escaped;
}

std::string get_stored_vfs_path(const std::string& state_dir) { return state_dir + "/vfs.json"; }

std::string format_vf_records(const StoredVfs& stored, const VfIdentities& identities,
                              const char* separator) {
  std::string text = std::format(R"({{"version":{},"vfs":[)", kVfsFormatVersion);
  const auto append_record = [&](const StoredVf* vf, const VfIdentity* identity) {
    if (text.back() != '[') text += ',';
    text.append(separator).append(format_record(vf, identity));
  };
  std::map<std::string_view, const VfIdentity*> stored_identities;
  for (const VfIdentity& identity : identities) {
    if (identity.is_stored) {
      stored_identities[identity.name] = &identity;
    } else {
      append_record(nullptr, &identity);
    }
  }
  for (const StoredVf& vf : stored) append_record(&vf, stored_identities[vf.name]);
  text.append(separator).append("]}").append(separator);
  if (text.size() > kMaxVfsFileSize || stored.size() > kMaxStoredVfs || !check_text_limits(text)) {
    throw std::runtime_error(
        std::format("the stored VFs would exceed the limit of {} MiB, {} VFs or {} keys",
                    kMaxVfsFileSize >> 20, kMaxStoredVfs, kMaxTextItems));
  }
  return text;
}

VfRecords parse_vf_records(const std::string& text) {
  return parse_state_file(text, parse_record_list);
}

std::set<std::string> parse_suspended_names(const std::string& text) {
  return parse_state_file<std::set<std::string>>(text, [](RecordJson& json, int /*version*/) {
    return json.at("suspended").get<std::set<std::string>>();
  });
}

}  // namespace madtun
