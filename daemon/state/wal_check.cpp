#include "daemon/state/wal_check.hpp"

#include <endian.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <span>
#include <vector>

namespace madtun {
namespace {

// The log header and the frame header both end in two words of salt and two of checksum.
constexpr size_t kWalHeaderWords = 8;
constexpr size_t kFrameHeaderWords = 6;

using WalWords = std::span<const uint32_t>;

// Cumulative over the header and all frames.
struct WalChecksum {
  bool is_big_endian = false;
  std::array<uint32_t, 2> sums{};

  void add_words(WalWords words) {
    for (size_t index = 0; index < words.size(); ++index) {
      const uint32_t word = is_big_endian ? be32toh(words[index]) : le32toh(words[index]);
      sums[index % 2] += word + sums[1 - index % 2];
    }
  }
  bool matches_header(WalWords header) const {
    return std::ranges::equal(sums, header.last(2), {}, [](uint32_t sum) { return htobe32(sum); });
  }
};

WalWords get_salt(WalWords header) { return header.last(4).first(2); }

bool read_words(std::istream& file, std::span<uint32_t> words) {
  const auto size = static_cast<std::streamsize>(words.size_bytes());
  return file.read(reinterpret_cast<char*>(words.data()), size).good();
}

}  // namespace

bool is_wal_undamaged(const std::string& path, size_t page_size) {
  std::ifstream file(path, std::ios::binary);
  std::array<uint32_t, kWalHeaderWords> header{};
  if (!read_words(file, header)) return true;
  WalChecksum checksum{.is_big_endian = (be32toh(header[0]) & 1) != 0};
  checksum.add_words(WalWords(header).first(kWalHeaderWords - 2));
  if (!checksum.matches_header(header)) return false;
  std::vector<uint32_t> frame(kFrameHeaderWords + page_size / sizeof(uint32_t));
  while (read_words(file, frame)) {
    const WalWords frame_header = WalWords(frame).first(kFrameHeaderWords);
    checksum.add_words(frame_header.first(2));
    checksum.add_words(WalWords(frame).subspan(kFrameHeaderWords));
    const bool has_salt = std::ranges::equal(get_salt(frame_header), get_salt(header));
    // The checksum does not cover the salt. Only a frame from before a reset fails both checks.
    if (has_salt != checksum.matches_header(frame_header)) return false;
    if (!has_salt) break;
  }
  return true;
}

}  // namespace madtun
