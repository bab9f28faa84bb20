#include "cli/capture/pcapng.hpp"

#include <endian.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "mad/frame.hpp"
#include "os/thread.hpp"

namespace madtun {
namespace {

constexpr uint32_t kSection = 0x0a0d0d0a, kInterface = 1, kStatistics = 5, kPacket = 6;
constexpr uint32_t kByteOrder = 0x1a2b3c4d, kMaxBlock = 1 << 20, kBlockOverhead = 12;
constexpr uint16_t kLinkTypeErf = 197;
constexpr size_t kBufferSize = size_t{256} << 10;
constexpr uint16_t kEndOfOptions = 0, kComment = 1, kPacketFlags = 2, kDropped = 5;
constexpr uint32_t kInbound = 1, kOutbound = 2;
constexpr std::string_view kMetadataPrefix = "madtun ";

struct ErfHeader {
  Octets<8> time;     // Seconds and their fraction, 32 bits each, little-endian.
  uint8_t type = 21;  // InfiniBand.
  uint8_t flags = 4;  // Variable-length record.
  Be16 record_length;
  Be16 losses;
  Be16 wire_length;
};

// Appends the values in host byte order, since pcapng uses the writer's.
void append_raw(std::string& output, const auto&... values) {
  (output.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

std::string_view view_raw(const auto& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

size_t get_padded_size(size_t size) { return (size + 3) / 4 * 4; }

// Appends the two lengths of a packet, and its ERF record.
void append_packet_data(std::string& output, const TraceRecord& record) {
  FrameEnd from{record.local_lid, record.local_gid.value_or(Gid())};
  FrameEnd to{record.peer_lid, record.peer_gid.value_or(Gid())};
  if (record.is_inbound()) std::swap(from, to);
  const std::optional<Pkey> pkey = record.wire_tid ? record.wire_pkey : record.guest_pkey;
  const Peer peer{.sl = record.sl, .has_grh = record.peer_gid.has_value()};
  const std::vector<uint8_t> frame = build_frame(record.mad, from, to, pkey.value_or(Pkey()), peer);
  const uint64_t micros = record.get_time_since_epoch().count();
  const uint64_t time = (micros / 1'000'000) << 32 | ((micros % 1'000'000) << 32) / 1'000'000;
  const auto size = static_cast<uint32_t>(sizeof(ErfHeader) + frame.size());
  append_raw(output, size, size,
             ErfHeader{.time = std::bit_cast<Octets<8>>(htole64(time)),
                       .record_length = static_cast<uint16_t>(size),
                       .wire_length = static_cast<uint16_t>(frame.size())});
  output.append(reinterpret_cast<const char*>(frame.data()), frame.size());
  output.resize(get_padded_size(output.size()));
}

}  // namespace

PcapngWriter::PcapngWriter(const std::string& path)
    : path_(path == "-" ? "standard output" : path),
      file_(path == "-" ? dup(STDOUT_FILENO)
                        : open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600),
            "cannot write " + path_) {
  if (isatty(file_.get()) != 0) {
    throw std::runtime_error(
        "cannot write pcapng to a terminal; specify a file, or pipe it to tshark -r -");
  }
  struct stat status{};
  is_regular_ = fstat(file_.get(), &status) == 0 && S_ISREG(status.st_mode);
  begin_block(kSection);
  append_raw(buffer_, kByteOrder, uint16_t{1}, uint16_t{0}, int64_t{-1});
  end_block();
  begin_block(kInterface);
  append_raw(buffer_, kLinkTypeErf, uint16_t{0}, uint32_t{0});
  end_block();
  flush();
}

void PcapngWriter::begin_block(uint32_t type) {
  block_offset_ = buffer_.size();
  append_raw(buffer_, type, uint32_t{0});
}

void PcapngWriter::end_block() {
  const auto size = static_cast<uint32_t>(buffer_.size() - block_offset_ + sizeof(uint32_t));
  buffer_.replace(block_offset_ + sizeof(uint32_t), sizeof size, view_raw(size));
  append_raw(buffer_, size);
  if (buffer_.size() >= kBufferSize) flush();
}

// The interface precedes the time.
void PcapngWriter::append_time(std::chrono::microseconds time) {
  append_raw(buffer_, uint32_t{0}, static_cast<uint32_t>(time.count() >> 32),
             static_cast<uint32_t>(time.count()));
}

void PcapngWriter::append_option(uint16_t code, std::string_view value, std::string_view suffix) {
  if (value.size() + suffix.size() > UINT16_MAX)
    throw std::runtime_error("cannot write " + path_ + ": a record exceeds 64 KiB");
  append_raw(buffer_, code, static_cast<uint16_t>(value.size() + suffix.size()));
  buffer_.append(value).append(suffix);
  buffer_.resize(get_padded_size(buffer_.size()));
}

void PcapngWriter::write_record(const TraceRecord& record, const std::string& metadata) {
  begin_block(record.event ? kStatistics : kPacket);
  append_time(record.get_time_since_epoch());
  if (!record.event) {
    append_packet_data(buffer_, record);
    append_option(kPacketFlags, view_raw(record.is_inbound() ? kInbound : kOutbound));
    const std::string owner = record.vf ? "vf " + *record.vf : record.own ? "service" : "no vf";
    append_option(kComment, owner + ": ", record.format_verdict());
  }
  append_option(kComment, kMetadataPrefix, metadata);
  append_option(kEndOfOptions, "");
  end_block();
}

void PcapngWriter::write_loss(std::chrono::microseconds time, uint64_t lost_count,
                              const std::string& metadata) {
  total_lost_count_ += lost_count;
  begin_block(kStatistics);
  append_time(time);
  append_option(kDropped, view_raw(total_lost_count_));
  append_option(kComment, kMetadataPrefix, metadata);
  append_option(kEndOfOptions, "");
  end_block();
}

// The buffer has whole blocks, and signals are blocked while it is written, so Ctrl-C leaves a
// valid file. A write to a pipe can block indefinitely, so signals stay unblocked for a pipe.
void PcapngWriter::flush() {
  if (buffer_.empty()) return;
  std::optional<BlockedSignals> blocked;
  if (is_regular_) blocked.emplace();
  for (std::string_view remaining = buffer_; !remaining.empty();) {
    const ssize_t written = ::write(file_.get(), remaining.data(), remaining.size());
    if (written < 0) {
      buffer_.clear();
      throw_errno("cannot write " + path_);
    }
    remaining.remove_prefix(written);
  }
  buffer_.clear();
}

PcapngReader::PcapngReader(const std::string& path)
    : path_(path == "-" ? "standard input" : path),
      file_(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC),
            "cannot read " + path_) {
  std::array<uint32_t, 3> start{};
  if (fill_buffer(kBlockOverhead)) std::memcpy(start.data(), buffer_.data(), kBlockOverhead);
  const auto [type, size, byte_order] = start;
  if (type != kSection || byte_order != kByteOrder || size <= kBlockOverhead || size > kMaxBlock)
    throw std::runtime_error(path_ + " is not a pcapng file from madtun trace --write");
  read_bytes(size);
  next_offset_ = size;
}

void PcapngReader::throw_block_error(const std::string& description) const {
  throw std::runtime_error(path_ + ": the block at byte " + std::to_string(offset_) + " " +
                           description);
}

bool PcapngReader::fill_buffer(size_t size) {
  while (buffer_.size() - read_offset_ < size) {
    buffer_.erase(0, std::exchange(read_offset_, 0));
    const size_t old_size = buffer_.size();
    buffer_.resize(old_size + kBufferSize);
    const ssize_t read_size = read(file_.get(), &buffer_[old_size], kBufferSize);
    if (read_size < 0) throw_errno("cannot read " + path_);
    buffer_.resize(old_size + read_size);
    if (read_size == 0) return false;
  }
  return true;
}

bool PcapngReader::has_buffered_input() const {
  std::array<uint32_t, 2> type_and_size{};
  const size_t unread_size = buffer_.size() - read_offset_;
  if (unread_size < sizeof type_and_size) return false;
  std::memcpy(type_and_size.data(), &buffer_[read_offset_], sizeof type_and_size);
  return unread_size >= type_and_size[1];
}

std::string_view PcapngReader::read_bytes(size_t size) {
  if (!fill_buffer(size)) throw_block_error("is truncated");
  return std::string_view(buffer_).substr(std::exchange(read_offset_, read_offset_ + size), size);
}

template <class T>
T PcapngReader::pop_value(std::string_view& bytes) const {
  if (bytes.size() < sizeof(T)) throw_block_error("is damaged: a field extends past its end");
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

// Returns madtun's metadata from a block's options, or an empty string if there is none.
std::string_view PcapngReader::find_metadata(std::string_view options) const {
  while (!options.empty()) {
    const auto code = pop_value<uint16_t>(options), size = pop_value<uint16_t>(options);
    if (get_padded_size(size) > options.size())
      throw_block_error("is damaged: an option extends past its end");
    const std::string_view value = options.substr(0, size);
    if (code == kComment && value.starts_with(kMetadataPrefix))
      return value.substr(kMetadataPrefix.size());
    options.remove_prefix(get_padded_size(size));
  }
  return {};
}

PcapngReader::Entry PcapngReader::parse_packet(std::string_view body) const {
  const auto [interface, time_high, time_low, size, full_size] =
      pop_value<std::array<uint32_t, 5>>(body);
  if (get_padded_size(size) > body.size())
    throw_block_error("is damaged: the packet extends past its end");
  const std::string_view metadata = find_metadata(body.substr(get_padded_size(size)));
  if (metadata.empty()) throw_block_error("was not written by madtun; read the file with tshark");
  std::string_view data = body.substr(0, size);
  pop_value<ErfHeader>(data);
  const Bytes mad = extract_mad({reinterpret_cast<const uint8_t*>(data.data()), data.size()});
  if (mad.empty()) throw_block_error("is damaged: the packet contains no MAD");
  return {metadata, mad};
}

std::optional<PcapngReader::Entry> PcapngReader::read_entry() {
  while (fill_buffer(1)) {
    offset_ = next_offset_;
    std::string_view view = read_bytes(2 * sizeof(uint32_t));
    const auto type = pop_value<uint32_t>(view), size = pop_value<uint32_t>(view);
    if (size < kBlockOverhead || size > kMaxBlock)
      throw_block_error("is damaged: invalid length " + std::to_string(size));
    view = read_bytes(size - kBlockOverhead + sizeof size);
    const std::string_view body = view.substr(0, size - kBlockOverhead);
    if (!view.ends_with(view_raw(size)))
      throw_block_error("is damaged: its two length fields differ");
    next_offset_ += size;
    if (type == kPacket) return parse_packet(body);
    if (type != kStatistics) continue;
    view = body;
    pop_value<std::array<uint32_t, 3>>(view);  // Interface and time.
    if (const std::string_view metadata = find_metadata(view); !metadata.empty())
      return Entry{metadata};
  }
  return std::nullopt;
}

}  // namespace madtun
