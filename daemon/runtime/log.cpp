#include "daemon/runtime/log.hpp"

#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <systemd/sd-journal.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "mad/time.hpp"
#include "os/printable.hpp"
#include "os/thread.hpp"

namespace madtun {
namespace {

constexpr size_t kMaxQueuedLines = 2048;
constexpr int kMaxGuestLinesPerMinute = 10;

std::shared_ptr<spdlog::logger> logger, synchronous_logger;
bool is_logging_to_journal = false;

// JOURNAL_STREAM is inherited even if standard error is redirected, so its value must be compared.
bool stderr_is_journal() {
  const char* const stream = std::getenv("JOURNAL_STREAM");
  struct stat status{};
  return stream != nullptr && fstat(STDERR_FILENO, &status) == 0 &&
         stream == fmt::format("{}:{}", status.st_dev, status.st_ino);
}

// The journal stores each line as an entry, so each line needs its own priority prefix.
void write_lines(spdlog::level::level_enum level, const char* prefix, const std::string& text) {
  if (!logger) return;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    logger->log(level, "{}{}", is_logging_to_journal ? prefix : "",
                escape_control_characters(line));
  }
}

}  // namespace

Logging::Logging() {
  // spdlog's thread inherits its signal mask, so it is started from one that blocks all signals.
  start_thread("log", [] { spdlog::init_thread_pool(kMaxQueuedLines, 1); }).join();
  is_logging_to_journal = stderr_is_journal();
  logger = spdlog::create_async_nb<spdlog::sinks::stderr_sink_mt>("madtund");
  logger->set_pattern(is_logging_to_journal ? "%v" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  synchronous_logger = std::make_shared<spdlog::logger>("audit", logger->sinks().front());
}

Logging::~Logging() {
  spdlog::shutdown();  // Flushes the queue, for which the logger must still exist.
  logger.reset();
  synchronous_logger.reset();
}

void log_info(const std::string& line) { write_lines(spdlog::level::info, "<6>", line); }
void log_warning(const std::string& line) { write_lines(spdlog::level::warn, "<4>", line); }

void log_synchronously(const std::string& line, std::vector<std::string> fields) {
  if (!synchronous_logger) return;
  if (is_logging_to_journal) {
    fields.insert(fields.end(), {"MESSAGE=" + line, "PRIORITY=5"});
    std::vector<iovec> iovecs;
    for (std::string& field : fields) {
      field = escape_control_characters(field);
      iovecs.push_back({field.data(), field.size()});
    }
    if (sd_journal_sendv(iovecs.data(), static_cast<int>(iovecs.size())) == 0) return;
  }
  synchronous_logger->info("{}{}", is_logging_to_journal ? "<5>" : "",
                           escape_control_characters(line));
}

void log_guest_error(const std::string& line) {
  static Time interval_end;
  static int line_count = 0;
  if (Clock::now() >= interval_end) {
    interval_end = Clock::now() + 1min;
    line_count = 0;
  }
  if (line_count == kMaxGuestLinesPerMinute) return;
  log_warning(++line_count < kMaxGuestLinesPerMinute ? line
                                                     : line + " (no more of these for a minute)");
}

}  // namespace madtun
