#include "pool.h"

#include <chrono>

namespace {

// Long enough to span the Python between two steps, since waking a thread costs about as much.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// A worker leaves a job once it has found this many runs in a row empty. If each looked at all of
// them, the cache lines that a job moves would grow with the square of the threads.
constexpr int kPatience = 8;

// Spins for a few microseconds at most, then offers the processor to whoever else wants it.
template <class Condition>
bool spin_for(Condition condition) {
  for (int spins = 0; spins < 256; ++spins) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

// Each pool has a slot, in which it says how many threads it has and until when it is busy. If the
// busy ones have more threads than there are processors, each takes its proportion, and at least
// one. Nobody waits for anybody, and the claim of a process that is killed or frozen lapses.
class Board {
 public:
  Board(uint64_t* slots, int count, int own, int processors, int threads)
      : slots_(reinterpret_cast<std::atomic<uint64_t>*>(slots)),
        count_(count),
        own_(own),
        threads_(threads),
        processors_(std::max(processors, threads)) {}

  // Says that a job is running, and gives the number of threads that it may use.
  int claim() {
    const uint64_t now = microseconds();
    if (busy_until_ < now + kJobMicroseconds / 2) post(now + kJobMicroseconds);
    int before = 0, all = 0;
    for (int slot = 0; slot < count_; ++slot) {
      const uint64_t posted = slots_[slot].load(std::memory_order_relaxed);
      if (slot == own_) before = all;
      if (posted >> kThreadBits > now) all += int(posted & ((1 << kThreadBits) - 1));
    }
    if (all <= processors_) return threads_;
    // Rounding the running totals, and not each share, leaves no processor out.
    return std::max(1, (before + threads_) * processors_ / all - before * processors_ / all);
  }

  void end_job() { post(microseconds() + kGapMicroseconds); }

 private:
  static constexpr int kThreadBits = 16;                 // a slot's time is in the bits above
  static constexpr uint64_t kJobMicroseconds = 200'000;  // longer than a task
  static constexpr uint64_t kGapMicroseconds = 2'000;    // longer than the Python between two steps

  // The steady clock is the same in every process.
  static uint64_t microseconds() {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    return uint64_t(std::chrono::duration_cast<std::chrono::microseconds>(now).count());
  }

  void post(uint64_t until) {
    busy_until_ = until;
    slots_[own_].store(until << kThreadBits | uint64_t(threads_), std::memory_order_relaxed);
  }

  std::atomic<uint64_t>* slots_;
  int count_, own_, threads_, processors_;
  uint64_t busy_until_ = 0;
};

Pool::Pool(int threads) : seats_(threads), allowed_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::join_board(uint64_t* slots, int count, int own, int processors) {
  board_ = std::make_unique<Board>(slots, count, own, processors, threads());
}

int Pool::renew_share() {
  if (!board_) return threads();
  const int share = board_->claim();
  if (share != allowed_.load(std::memory_order_relaxed)) allowed_ = share;
  return share;
}

void Pool::stop() {
  for (Seat& seat : seats_) {
    seat.state = State::kDismissed;
    seat.wake();
  }
  for (std::thread& worker : workers_) worker.join();
}

void Pool::share(int tasks, const void* body, Call call) {
  const Job job{body, call, std::min(tasks, renew_share())};
  if (job.team <= 1) {
    for (int task = 0; task < tasks; ++task) {
      if (task) renew_share();
      call(body, task, 0);
    }
    if (board_) board_->end_job();
    return;
  }
  // A worker may look at a run before it is set. It then sees an earlier job's, which is empty.
  for (int thread = 0; thread < job.team; ++thread) {
    Seat& seat = seats_[thread];
    const auto start = [&](int run) { return uint64_t(tasks) * run / job.team; };
    seat.run.store(start(thread + 1) << 32 | start(thread), std::memory_order_relaxed);
    if (thread == 0) continue;
    seat.job = job;
    seat.state.store(State::kInvited, std::memory_order_release);
  }
  // A worker says that it sleeps and then looks at its state, so one of us sees the other's store.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int thread = 1; thread < job.team; ++thread) seats_[thread].wake();
  take_tasks(job, 0, job.team);  // from every run, so no task is left
  for (int thread = 1; thread < job.team; ++thread) seats_[thread].await_leaving();
  if (board_) board_->end_job();
}

void Pool::take_tasks(Job job, int thread, int patience) {
  const auto has_task = [](uint64_t run) { return uint32_t(run) < run >> 32; };
  for (int offset = 0, empty = 0; offset < job.team && empty < patience; ++offset) {
    std::atomic<uint64_t>& run = seats_[(thread + offset) % job.team].run;
    ++empty;
    while (has_task(run.load(std::memory_order_relaxed))) {
      // A long job gives up threads to another process at once, and not at its end.
      if (thread == 0) renew_share();
      if (thread >= allowed_.load(std::memory_order_relaxed)) return;
      const uint64_t taken = run.fetch_add(1, std::memory_order_relaxed);
      if (has_task(taken)) job.call(job.body, int(uint32_t(taken)), thread);
      empty = 0;
    }
  }
}

void Pool::serve(int thread) {
  for (Seat& seat = seats_[thread];;) {
    seat.await_call();
    State state = State::kInvited;
    if (seat.state.compare_exchange_strong(state, State::kWorking)) {
      take_tasks(seat.job, thread, kPatience);
      seat.state.store(State::kIdle, std::memory_order_release);
    } else if (state == State::kDismissed) {
      return;
    }
  }
}

bool Pool::Seat::is_called() const { return state != State::kIdle; }

// It also returns if it wakes too late for its job, and so spins for the next.
void Pool::Seat::await_call() {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin_for([&] { return is_called(); })) return;
  }
  std::unique_lock lock(mutex);
  asleep = true;
  if (is_called()) asleep = false;
  bell.wait(lock, [&] { return !asleep; });
}

void Pool::Seat::wake() {
  if (!asleep) return;
  {
    const std::lock_guard lock(mutex);
    asleep = false;
  }
  bell.notify_one();
}

// An invitation that has not been taken is withdrawn.
void Pool::Seat::await_leaving() {
  State invited = State::kInvited;
  if (state == invited && state.compare_exchange_strong(invited, State::kIdle)) return;
  while (!spin_for([&] { return state == State::kIdle; })) continue;
}
