// madtun report: an archive of what a bug report needs.
//
// Each part is the output of a separate process, and all run at once under one deadline. So a part
// that fails or hangs, as when the service is stuck, costs only its own file. tar is run instead of
// linking libarchive, whose dependencies would slow the start of every command.
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <ranges>

#include "cli/command.hpp"
#include "config/config.hpp"
#include "mad/text.hpp"
#include "os/files.hpp"
#include "os/pidfd.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

constexpr Duration kReportTimeout = 20s;
constexpr size_t kMaxReportedFileSize = size_t{64} << 20;
constexpr const char* kVersionsScript = R"(
"$0" --version; madtund --version; uname -srvm; grep PRETTY_NAME /etc/os-release
dpkg-query -W 'madtun*' rdma-core 'libibverbs*' 'libibumad*' 'librdmacm*' 2>/dev/null
grep -s . /sys/module/madtun_cm/version /sys/class/infiniband/*/fw_ver /sys/class/infiniband/*/board_id
true)";

struct ReportPart {
  std::string file_name;
  std::vector<std::string> args;
  pid_t pid = 0;  // Zero if it could not be started.
};

std::vector<ReportPart> list_report_parts(const std::string& runtime_dir) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<ReportPart> parts{
      {"status.json", {"status", "--json"}},
      {"vfs.json", {"vf", "list", "--json"}},
      {"doctor.txt", {"doctor"}},
      {"metrics.prom", {"metrics"}},
      {"connections.txt", {"connections", "--verbose"}},
      {"groups.txt", {"groups"}},
      {"drops.txt", {"trace", "--drops", "--last", "1000"}},
      {"history.pcapng", {"trace", "--own", "--last", "50000", "--write", "-"}}};
  for (ReportPart& part : parts)
    part.args.insert(part.args.begin(), {self, "--runtime-dir", runtime_dir});
  parts.push_back({"versions.txt", {"sh", "-c", kVersionsScript, self}});
  parts.push_back(
      {"journal.txt",
       {"journalctl", "--unit=madtun*", "--lines=10000", "--output=short-iso-precise"}});
  return parts;
}

Fd create_private_file(const std::string& path) {
  return {open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0600),
          "cannot create " + path};
}

// Returns zero if the program cannot be started, and then writes the reason to `error_fd`.
pid_t spawn_redirected(std::vector<std::string> args, int output_fd, int error_fd) {
  std::vector<char*> argv;
  for (std::string& arg : args) argv.push_back(arg.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, error_fd, STDERR_FILENO);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return pid;
  dprintf(error_fd, "cannot run %s: %s\n", argv[0], std::strerror(error));
  return 0;
}

// Kills the process at `deadline`. Returns whether its exit status is zero.
bool wait_for_success(pid_t pid, Time deadline) {
  if (pid == 0) return false;
  const Fd pidfd = open_pidfd(pid);
  if (!pidfd) throw_errno("pidfd_open");
  if (!wait_for_events(pidfd.get(), POLLIN, deadline)) kill(pid, SIGKILL);
  int wait_status = 0;
  return waitpid(pid, &wait_status, 0) == pid && wait_status == 0;
}

// A valid file names only the path of the SA's key, but a comment or a mistake can have the key.
std::string remove_config_secrets(std::string_view text) {
  std::string result;
  for (const auto line_range : text | std::views::split('\n')) {
    std::string_view line(line_range);
    line = line.substr(0, line.find('#'));
    const std::string lower_case = to_lower_case(line);
    size_t index = lower_case.find("key");
    while (index != std::string::npos && index != 0 && lower_case[index - 1] == 'p')
      index = lower_case.find("key", index + 1);
    // A line such as "sa_key 0x1", which is OpenSM's syntax, has a value and no equals sign.
    if (index != std::string::npos && !line.contains('=') && !line.contains('[')) {
      result.append(line.substr(0, index)).append("key ...\n");
      continue;
    }
    const size_t equals = lower_case.find('=', index);
    result.append(line.substr(0, equals)).append(equals != std::string::npos ? "= ...\n" : "\n");
  }
  return result;
}

// Returns the names of the files that it could not copy.
std::vector<std::string> copy_settings(const std::string& config_path,
                                       const std::string& directory) {
  std::vector<std::string> failed_names;
  const auto copy_file = [&](const std::string& name, const auto& read_content) {
    try {
      replace_file(directory + "/" + name, read_content());
    } catch (const std::exception& error) {
      replace_file(directory + "/" + name + ".stderr", error.what() + std::string("\n"));
      failed_names.push_back(name);
    }
  };
  copy_file("madtun.toml", [&] {
    const std::optional<std::string> text = read_file(config_path, kMaxReportedFileSize);
    if (!text) throw std::runtime_error(config_path + " does not exist");
    return remove_config_secrets(*text);
  });
  copy_file("stored-vfs.json", [&] {
    std::string state_dir;
    try {
      state_dir = read_config(config_path).state_dir;
    } catch (const std::exception&) {  // The message could quote a key.
      throw std::runtime_error("state_dir is unknown, because " + config_path + " is not valid");
    }
    // The service's user owns state_dir, so a symbolic link there could name a file of root's.
    const std::string path = state_dir + "/vfs.json";
    const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (!file && errno == ENOENT) return std::string();
    if (!file) throw_errno("cannot read " + path);
    return read_file(std::format("/proc/self/fd/{}", file.get()), kMaxReportedFileSize)
        .value_or("");
  });
  return failed_names;
}

// Returns the names of the files whose command failed. Its messages are in NAME.stderr.
std::vector<std::string> run_report_parts(const std::string& runtime_dir,
                                          const std::string& directory) {
  std::vector<ReportPart> parts = list_report_parts(runtime_dir);
  for (ReportPart& part : parts) {
    const std::string path = directory + "/" + part.file_name;
    part.pid = spawn_redirected(part.args, create_private_file(path).get(),
                                create_private_file(path + ".stderr").get());
  }
  const Time deadline = Clock::now() + kReportTimeout;
  std::vector<std::string> failed_names;
  for (const ReportPart& part : parts) {
    const std::string path = directory + "/" + part.file_name;
    const bool has_succeeded = wait_for_success(part.pid, deadline);
    const bool has_messages = !std::filesystem::is_empty(path + ".stderr");
    // doctor's exit status is 1 if it finds a problem, which it reports on standard output.
    if (!has_succeeded && (has_messages || std::filesystem::is_empty(path)))
      failed_names.push_back(part.file_name);
    if (!has_messages) remove_file(path + ".stderr");
  }
  return failed_names;
}

struct ReportDirectory {
  ReportDirectory() : path(std::filesystem::temp_directory_path() / "madtun-report-XXXXXX") {
    if (mkdtemp(path.data()) == nullptr) throw_errno("cannot create " + path);
  }
  ReportDirectory(const ReportDirectory&) = delete;
  ReportDirectory& operator=(const ReportDirectory&) = delete;
  ~ReportDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path;
};

}  // namespace

int run_report(const Invocation& invocation) {
  const std::string& archive_path = invocation.operands.front();
  const ReportDirectory temporary;
  const std::string directory = temporary.path + "/madtun-report";
  make_directories(directory, 0700);
  const Fd archive = create_private_file(archive_path);

  std::vector<std::string> missing_names = run_report_parts(invocation.runtime_dir, directory);
  missing_names.append_range(copy_settings(
      invocation.has_option("config") ? invocation.get_text("config") : "/etc/madtun/madtun.toml",
      directory));
  const pid_t tar = spawn_redirected({"tar", "-czf", "-", "-C", temporary.path, "madtun-report"},
                                     archive.get(), STDERR_FILENO);
  if (!wait_for_success(tar, kNever)) {
    remove_file(archive_path);
    throw std::runtime_error("tar could not write " + archive_path);
  }

  if (invocation.print_json_if_requested({{"file", archive_path}, {"missing", missing_names}}))
    return 0;
  for (const std::string& name : missing_names)
    print_warning(std::format("the report lacks {0}; {0}.stderr in it has the reason", name));
  std::println("Wrote {}. It has no keys or payload, but it names hosts, users, VFs and addresses.",
               escape_control_characters(archive_path));
  return 0;
}

}  // namespace madtun
