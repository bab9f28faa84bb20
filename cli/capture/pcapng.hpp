// Traces as pcapng files that Wireshark dissects.
//
// Each MAD is framed as the InfiniBand packet that would carry it, inside an ERF record. The
// packet's first comment has the VF and the verdict. Its second, the metadata, has the other fields
// of the TraceRecord as JSON. An event, or a count of lost records, is an interface
// statistics block with metadata.
#pragma once

#include "control/trace_record.hpp"
#include "os/fd.hpp"

namespace madtun {

class PcapngWriter {
 public:
  explicit PcapngWriter(const std::string& path);  // "-" is standard output.

  // Output is buffered until flush(), or until there is much of it.
  void write_record(const TraceRecord& record, const std::string& metadata);
  void write_loss(std::chrono::microseconds time, uint64_t lost_count, const std::string& metadata);
  void flush();

 private:
  void begin_block(uint32_t type);
  void end_block();
  void append_time(std::chrono::microseconds time);
  void append_option(uint16_t code, std::string_view value, std::string_view suffix = {});

  std::string path_;
  Fd file_;
  std::string buffer_;
  size_t block_offset_ = 0;  // In `buffer_`, of the block being written.
  bool is_regular_ = false;
  uint64_t total_lost_count_ = 0;
};

class PcapngReader {
 public:
  // It is valid until the next read_entry().
  struct Entry {
    std::string_view metadata;
    Bytes mad;  // Empty for an event or a loss.
  };

  explicit PcapngReader(const std::string& path);  // "-" is standard input.

  std::optional<Entry> read_entry();
  // If false, read_entry() reads from the file, which may block.
  bool has_buffered_input() const;
  // Throws an error with the path and the offset of the current block.
  [[noreturn]] void throw_block_error(const std::string& description) const;

 private:
  // Returns false if the file has fewer than `size` unread bytes.
  bool fill_buffer(size_t size);
  std::string_view read_bytes(size_t size);
  template <class T>
  T pop_value(std::string_view& bytes) const;
  std::string_view find_metadata(std::string_view options) const;
  Entry parse_packet(std::string_view body) const;

  std::string path_;
  Fd file_;
  std::string buffer_;
  size_t read_offset_ = 0;  // In `buffer_`.
  uint64_t offset_ = 0;     // Of the block being read.
  uint64_t next_offset_ = 0;
};

}  // namespace madtun
