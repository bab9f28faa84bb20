// Decodes the payloads of SA, CM, SMP and PMA MADs into named fields.
#pragma once

#include <string>

#include "mad/mad.hpp"
#include "mad/text.hpp"

namespace madtun {

// A number or a LID is formatted in decimal, and any other identifier by its to_string().
struct DecodedField {
  DecodedField(std::string field_name, std::string text)
      : name(std::move(field_name)), value(std::move(text)) {}
  DecodedField(const char* field_name, uint64_t number)
      : DecodedField(field_name, std::to_string(number)) {}
  DecodedField(const char* field_name, Lid lid) : DecodedField(field_name, lid.value()) {}
  DecodedField(const char* field_name, const auto& id)
    requires requires { to_string(id); }
      : DecodedField(field_name, to_string(id)) {}

  std::string name, value;
};
using Fields = std::vector<DecodedField>;

// Only the first record of a table is decoded. The result is empty for any other class.
Fields decode_payload(const Mad& mad);

// Internal to this directory.

Fields decode_smp(const Mad& mad);
Fields decode_pma(const Mad& mad);
// Converts a NUL-terminated string from an untrusted MAD to printable ASCII.
std::string to_printable_ascii(Bytes bytes);

}  // namespace madtun
