// The fuzz targets and their shared helpers. Each target takes one input, and aborts if an
// invariant is violated.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>

#include "mad/mad.hpp"

namespace madtun::fuzz {

void require(bool condition, const char* invariant);

inline std::string to_byte_string(Bytes bytes) { return {bytes.begin(), bytes.end()}; }

// Reads a fuzz input sequentially. Reads past its end return zeros.
class Input {
 public:
  explicit Input(Bytes bytes) : remaining_(bytes) {}

  bool empty() const { return remaining_.empty(); }
  Bytes read_bytes(size_t size) {
    const Bytes consumed = remaining_.first(std::min(size, remaining_.size()));
    remaining_ = remaining_.subspan(consumed.size());
    return consumed;
  }
  Bytes read_remaining() { return read_bytes(remaining_.size()); }
  uint8_t read_byte() { return empty() ? 0 : read_bytes(1)[0]; }
  bool read_one_in(uint8_t count) { return read_byte() % count == count - 1; }

  template <class T>
  T read_choice(std::initializer_list<T> choices) {
    return choices.begin()[read_byte() % choices.size()];
  }
  template <WireFormat T>
  T read_struct() {
    T value{};
    std::ranges::copy(read_bytes(sizeof value), reinterpret_cast<uint8_t*>(&value));
    return value;
  }

 private:
  Bytes remaining_;
};

void fuzz_tunnel(Bytes bytes);
void fuzz_ring(Bytes bytes);
void fuzz_framing(Bytes bytes);

void fuzz_wire(Bytes bytes);
void fuzz_sa_table(Bytes bytes);
void fuzz_router(Bytes bytes);
void fuzz_neighbor(Bytes bytes);

void fuzz_control(Bytes bytes);
void fuzz_config(Bytes bytes);
void fuzz_state(Bytes bytes);
void fuzz_stored_vfs(Bytes bytes);

void fuzz_ucma(Bytes bytes);

// Seed inputs, each defined in its target's source file.
using Seeds = std::vector<std::string>;
Seeds make_tunnel_seeds();
Seeds make_framing_seeds();
Seeds make_router_seeds();
Seeds make_neighbor_seeds();
Seeds make_state_seeds();
Seeds make_ucma_seeds();

}  // namespace madtun::fuzz
