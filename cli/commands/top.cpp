#include <thread>

#include "cli/command.hpp"
#include "cli/table.hpp"
#include "cli/top/view.hpp"
#include "config/value.hpp"

namespace madtun {
namespace {

const Column& get_sort_column(const Invocation& invocation) {
  const std::string requested_name =
      invocation.has_option("sort") ? to_lower_case(invocation.get_text("sort")) : "mads";
  std::vector<const char*> names;
  for (const Column& column : get_top_columns()) {
    if (column.name == requested_name) return column;
    names.push_back(column.name);
  }
  throw_invalid_value("--sort", invocation.get_text("sort"),
                      std::format("one of {}", join_strings(names, ", ")));
}

void print_activity(const Activity& activity) {
  Table table({std::from_range, get_top_columns() | std::views::transform(&Column::heading)});
  for (const VfActivity& vf : activity.vfs) {
    std::vector<std::string> cells;
    for (const Column& column : get_top_columns()) cells.push_back(column.format_text(vf));
    table.add_row(std::move(cells));
  }
  table.print();
}

class Top {
 public:
  explicit Top(const Invocation& invocation)
      : invocation_(invocation),
        sort_column_(get_sort_column(invocation)),
        interval_(invocation.get_value<Duration>("interval")),
        count_(invocation.get_value("count")),
        meter_(invocation.send_request(UsageRequest())) {}

  void print_samples() {
    for (uint64_t printed_count = 0; printed_count < std::max<uint64_t>(count_, 1);
         ++printed_count) {
      std::this_thread::sleep_for(interval_);
      Activity activity = get_sample();
      sort_by_column(sort_column_, false, activity.vfs);
      if (invocation_.has_option("json")) {
        std::print("{}", to_json_line(activity));
      } else {
        if (printed_count != 0) std::println();
        print_activity(activity);
      }
      flush_stdout();
    }
  }

  void run_interactive() {
    constexpr Duration kFirstInterval = 250ms;  // Short, so that the first sample appears quickly.
    Screen screen;
    TopView view(screen, sort_column_);
    view.show_notice("measuring");
    Time next_sample_time = Clock::now() + std::min(interval_, kFirstInterval);
    for (uint64_t sample_count = 0;;) {
      view.draw();
      const Screen::Key key =
          screen.wait_for_key(std::chrono::ceil<Milliseconds>(next_sample_time - Clock::now()));
      if (key == Screen::Key::quit) return;
      view.handle_key(key);
      if (Clock::now() < next_sample_time) continue;
      if (count_ != 0 && sample_count++ == count_) return;
      try {
        view.show_activity(get_sample());
      } catch (const std::runtime_error& error) {
        view.show_notice(error.what());  // The service may only be restarting.
      }
      next_sample_time = Clock::now() + interval_;
    }
  }

 private:
  Activity get_sample() { return meter_.add_sample(invocation_.send_request(UsageRequest())); }

  const Invocation& invocation_;
  const Column& sort_column_;
  Duration interval_;
  uint64_t count_;  // Zero without --count.
  ActivityMeter meter_;
};

}  // namespace

int run_top(const Invocation& invocation) {
  Top top(invocation);
  if (invocation.has_option("json") || !Screen::is_supported()) {
    top.print_samples();
  } else {
    top.run_interactive();
  }
  return 0;
}

}  // namespace madtun
