#include "runtime/monitor.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <system_error>

namespace myext {
namespace {

constexpr Duration kMonitorTick = 100ms;

void print_problem(const std::string& what, const std::exception& error) {
  std::fputs((printable("myext: " + what + ": " + error.what()) + "\n").c_str(), stderr);
}

GroupRecords records_of(const WatchedGroup& group) {
  return {group.topology(), group.timeout, group.history.recent(group.settings.flight_records)};
}

uint64_t first_order_in_dump(const WatchSettings& settings) {
  const uint64_t next = History::next_order();
  return next - std::min<uint64_t>(next, settings.flight_records);
}

std::string dump_path_of(const WatchSettings& settings) {
  const char* const dynamic = settings.dynamic_dump_path ? std::getenv("TORCH_FR_DUMP_TEMP_FILE") : nullptr;
  return dynamic != nullptr ? dynamic : settings.dump_path;
}

// For this user alone, also if the file is left over from an earlier job.
void write_file(const std::filesystem::path& path, const std::string& content) {
  constexpr mode_t kPrivate = S_IRUSR | S_IWUSR;
  std::filesystem::create_directories(path.parent_path());
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, kPrivate);
  const std::unique_ptr<FILE, int (*)(FILE*)> file(descriptor < 0 ? nullptr : fdopen(descriptor, "w"),
                                                   std::fclose);
  const bool written =
      file && (!std::filesystem::is_regular_file(path) || fchmod(descriptor, kPrivate) == 0) &&
      std::fwrite(content.data(), content.size(), 1, file.get()) == 1 && std::fflush(file.get()) == 0;
  if (!written) throw std::system_error(errno, std::generic_category(), path);
}

}  // namespace

// Never destroyed, since groups may outlive statics. A forked child leaves its parent's alone.
Monitor& Monitor::of_this_process() {
  static std::atomic<Monitor*> instance{new Monitor};
  if (Monitor* inherited = instance; inherited->process_.forked()) {
    auto* const own = new Monitor;
    if (!instance.compare_exchange_strong(inherited, own)) delete own;
  }
  return *instance;
}

void Monitor::add(WatchedGroup& group) {
  // The first heartbeat, or a rank that is stopped before the first tick would never count as silent.
  if (group.has_heartbeat()) group.control.progress.publish({});
  {
    const std::scoped_lock lock(tick_mutex_, dump_mutex_);
    if (!ticker_) {
      History::set_time(wall_time());
      auto ticker = std::make_unique<os::Ticker>();
      const os::SignalsBlocked inherited_mask;  // The program's signals are for its own threads.
      ticker->start("myext-monitor", kMonitorTick, [this] { tick(); });
      ticker_ = std::move(ticker);
    }
    groups_.push_back(&group);
  }
  group.mailbox().introduce(group.settings.identity);
  if (group.settings.flight_records == 0) return;
  group.control.failure.set_observer([this, &group] { return dump_after_failure(group); });
}

void Monitor::remove(WatchedGroup& group) {
  group.control.failure.set_observer(nullptr);
  std::unique_ptr<os::Ticker> last_ticker;  // It stops once the locks are free.
  const std::scoped_lock lock(tick_mutex_, dump_mutex_);
  const bool oldest = !groups_.empty() && groups_.front() == &group;
  if (std::erase(groups_, &group) == 0) return;
  // A dump begins where the oldest group does.
  oldest ? destroyed_.clear() : keep_records(group);
  if (groups_.empty()) last_ticker = std::move(ticker_);
}

void Monitor::keep_records(const WatchedGroup& group) {
  if (!group.settings.job.empty()) return;
  const uint64_t first_order = first_order_in_dump(group.settings);
  const auto outdated = [&](const GroupRecords& kept) {
    return kept.records.empty() || kept.records.back().order < first_order;
  };
  if (GroupRecords kept = records_of(group); !outdated(kept)) destroyed_.push_back(std::move(kept));
  while (!destroyed_.empty() && outdated(destroyed_.front())) destroyed_.pop_front();
}

answers::Groups Monitor::job_of(const WatchedGroup& member) const {
  answers::Groups job = groups_;
  std::erase_if(job, [&](const WatchedGroup* group) { return group->settings.job != member.settings.job; });
  return job;
}

void Monitor::tick() {
  const std::scoped_lock lock(tick_mutex_);
  History::set_time(wall_time());
  try {
    for (WatchedGroup* group : groups_) {
      group->control.failure.notice();
      group->look();
    }
    publish_stalls();
    for (WatchedGroup* group : groups_) {
      answer(*group);
      group->warn_of_stalls();
    }
  } catch (const std::exception& error) {
    print_problem("could not look at this rank's groups", error);
  }
}

// In each group that spans hosts: the call of the job that matters most to this rank, in whichever group.
void Monitor::publish_stalls() const {
  using Foremost = std::pair<const WatchedGroup*, const Wait*>;
  const auto weight = [](const Wait& wait) { return std::pair(wait.blocked, wait.seconds()); };
  std::map<std::string, Foremost> by_job;
  for (const WatchedGroup* group : groups_) {
    for (const Wait& wait : group->waits()) {
      if (!wait.wanted || wait.type == Wait::Type::kDelegated) continue;
      Foremost& foremost = by_job.try_emplace(group->settings.job, group, &wait).first->second;
      if (weight(wait) > weight(*foremost.second)) foremost = {group, &wait};
    }
  }
  for (WatchedGroup* group : groups_) {
    if (!group->has_heartbeat()) continue;
    const auto [owner, wait] = by_job[group->settings.job];
    group->control.progress.publish(owner != nullptr ? owner->summarise(*wait) : Stall{});
  }
}

void Monitor::answer(const WatchedGroup& group) {
  constexpr std::array<const char*, Mailbox::kSubjects> kNames{"counters", "waits", "stacks", "dump"};
  Mailbox& mailbox = group.mailbox();
  if (std::ranges::all_of(mailbox.wanted, [](const auto& flag) { return flag == 0; })) return;
  Json answers = Json::dict();
  Json blanks = Json::dict();
  for (size_t subject = 0; subject < kNames.size(); ++subject) {
    if (mailbox.wanted[subject].exchange(0) == 0) continue;
    answers.set(kNames[subject], answer(group, static_cast<Mailbox::Subject>(subject)));
    blanks.set(kNames[subject], {});
  }
  const std::string text = answers.str();
  mailbox.reply(text.size() <= mailbox.answer.size() ? text : blanks.str());
}

Json Monitor::answer(const WatchedGroup& group, Mailbox::Subject subject) {
  switch (subject) {
    case Mailbox::kCounters:
      return answers::counters(job_of(group));
    case Mailbox::kWaits:
      return answers::waits(job_of(group));
    case Mailbox::kStacks:
      return group.settings.stacks();
    default:
      try {
        return Json::dict({{"path", dump(group)}});
      } catch (const std::exception& error) {
        return Json::dict({{"error", error.what()}});
      }
  }
}

std::string Monitor::dump(const WatchedGroup& group, std::string path) {
  if (group.settings.flight_records == 0) {
    throw std::runtime_error("the flight recorder is off, since TORCH_FR_BUFFER_SIZE is 0");
  }
  path = std::filesystem::absolute(path.empty() ? dump_path_of(group.settings) : path);
  const std::scoped_lock lock(dump_mutex_);
  uint64_t origin = group.first_order;
  std::vector<GroupRecords> records;
  for (const WatchedGroup* member : job_of(group)) {
    origin = std::min(origin, member->first_order);
    records.push_back(records_of(*member));
  }
  if (group.settings.job.empty()) records.insert(records.end(), destroyed_.begin(), destroyed_.end());
  write_file(path, flight_record(records, {std::max(origin, first_order_in_dump(group.settings)), origin}));
  return path;
}

std::string Monitor::dump_after_failure(const WatchedGroup& group) {
  try {
    const std::string folder = std::filesystem::path(dump(group)).parent_path();
    return "\nFlight records were written. To compare the ranks' calls: torchfrtrace " + printable(folder);
  } catch (const std::exception& error) {
    print_problem("could not write the flight record", error);
    return "";
  }
}

}  // namespace myext
