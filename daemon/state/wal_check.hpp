// SQLite ignores a write-ahead log from its first invalid frame on, and reports nothing. This
// verifies the log, whose format is in section 4 of SQLite's "Database File Format".
#pragma once

#include <string>

namespace madtun {

// False if the header or a complete frame of the log at `path` is damaged. A missing log, an
// incomplete last frame and frames from before the log's last reset are not damage.
bool is_wal_undamaged(const std::string& path, size_t page_size);

}  // namespace madtun
