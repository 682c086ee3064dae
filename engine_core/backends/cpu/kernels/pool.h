// The threads that share a kernel's tasks, and the scratch memory that kernels borrow.
//
// A job invites no more threads than it has tasks. Each starts on its own run of adjacent tasks, so
// that it streams through memory, and then takes from its neighbours' runs. A job does not wait for
// a thread that never came, so losing a processor for a while costs only that processor's share.
// No cache line or lock is common to all threads. Idle threads spin briefly, then sleep.
//
// Pools of several processes divide the processors through a `Board`, in memory that they share.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

class Scratch {
 public:
  // Memory aligned to a cache line, valid until the next call. Not for use inside a task.
  template <class T>
  T* take(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (capacity_ < lines) {
      lines_.reset(new Line[lines]);  // not zeroed, so pages that no kernel uses cost nothing
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

class Board;

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // The most that a job may use. It never changes.
  int threads() const { return int(seats_.size()); }

  // `slots` must outlive the pool, and no other pool may have the `own` one.
  void join_board(uint64_t* slots, int count, int own, int processors);

  // How many threads the latest job was allowed.
  int allowed() const { return allowed_; }

  // Calls body(task, thread) once for each task, and returns when all have ended.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    share(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  Scratch scratch;           // for any kernel
  Scratch between_products;  // for results that outlive a kernel that uses `scratch`

 private:
  using Call = void (*)(const void* body, int task, int thread);
  struct Job {
    const void* body;
    Call call;
    int team;  // threads 0 to team - 1 have runs
  };
  enum class State { kIdle, kInvited, kWorking, kDismissed };

  // All that passes between the caller and one thread. A job touches only its first cache line.
  struct alignas(128) Seat {
    std::atomic<uint64_t> run{0};  // its end in the high half, and its next task in the low
    std::atomic<State> state{State::kIdle};
    std::atomic<bool> asleep{false};
    Job job{};
    std::mutex mutex;
    std::condition_variable bell;

    bool is_called() const;
    void await_call();
    void wake();
    void await_leaving();
  };

  void share(int tasks, const void* body, Call call);
  void take_tasks(Job job, int thread, int patience);
  int renew_share();
  void serve(int thread);
  void stop();

  std::vector<Seat> seats_;  // the first is the caller's
  std::vector<std::thread> workers_;
  std::unique_ptr<Board> board_;
  alignas(128) std::atomic<int> allowed_;  // workers read it often, and it seldom changes
};

// For light work on each row. With few threads a task is several rows, so that a small batch stays
// on one thread. With many it is as little as one, or most of them would wait for a few.
template <class Body>
void for_each_row(Pool& pool, int rows, const Body& body) {
  constexpr int kMostRows = 8;
  const int each = std::clamp(std::max(rows, 2 * kMostRows) / pool.threads(), 1, kMostRows);
  pool.for_each((rows + each - 1) / each, [&](int task, int) {
    for (int row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
  });
}
