#include "pool.h"

#include <chrono>
#include <cstdint>

namespace {

// Long enough to span the Python between two steps, since waking a thread costs about as much.
constexpr auto kSpinTime = std::chrono::microseconds(500);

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

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  {
    const std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::share(int tasks, const void* body, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  for (int thread = 0; thread < threads(); ++thread) {
    runs_[thread].next.store(int(int64_t(tasks) * thread / threads()), std::memory_order_relaxed);
    runs_[thread].end = int(int64_t(tasks) * (thread + 1) / threads());
  }
  body_ = body;
  call_ = call;
  open_ = true;
  ++job_;
  if (sleeping_ > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  take_tasks(0);
  // A worker counts itself in before it looks at open_, so none can slip in after this wait.
  open_ = false;
  while (!spin_for([&] { return joined_ == 0; })) continue;
}

void Pool::take_tasks(int thread) {
  for (int offset = 0; offset < threads(); ++offset) {
    Run& run = runs_[(thread + offset) % threads()];
    while (run.next.load(std::memory_order_relaxed) < run.end) {
      const int task = run.next.fetch_add(1, std::memory_order_relaxed);
      if (task < run.end) call_(body_, task, thread);
    }
  }
}

void Pool::serve(int thread) {
  for (unsigned job = 0;;) {
    await_job_after(job);
    job = job_;
    if (stopping_) return;
    ++joined_;
    if (open_) take_tasks(thread);
    --joined_;
  }
}

void Pool::await_job_after(unsigned job) {
  const auto arrived = [&] { return job_ != job; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin_for(arrived)) return;
  }
  std::unique_lock lock(sleep_mutex_);
  ++sleeping_;
  wake_.wait(lock, arrived);
  --sleeping_;
}
