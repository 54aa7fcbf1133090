// The thread pool that all kernels share.
//
// Threads claim tasks as they go, and a job never waits for a thread that has claimed none. So a
// thread that has lost its core to another program delays little. Idle threads sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

class ThreadPool {
 public:
  // Sets the number of threads, the caller of `run` included. Spare threads sleep.
  void resize(int num_threads) {
    const std::lock_guard job(job_mutex);
    for (; num_started < num_threads; num_started++)
      std::thread(&ThreadPool::work, this, num_started).detach();
    size = num_threads;
  }

  int num_threads() const { return size; }

  // Calls `task(index, upcoming)` for each index, and returns when all have finished. `upcoming` is
  // the index that the same thread gets next, or -1. A task can prefetch that one's input.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, -1);
    const std::lock_guard job(job_mutex);
    function = [](const void* closure, int index, int upcoming) {
      (*(const Task*)closure)(index, upcoming);
    };
    closure = &task;
    num_tasks = count;
    unfinished = count;
    unclaimed = count;
    has_work.notify();
    run_tasks();
    is_done.wait([this] { return unfinished == 0; });
  }

 private:
  // Waits for a condition: first awake, since the kernels of a step follow each other closely.
  class Signal {
   public:
    template <class Condition>
    void wait(Condition holds) {
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
      while (!holds()) {
        if (std::chrono::steady_clock::now() > deadline) return sleep(holds);
        std::this_thread::yield();
      }
    }

    void notify() {
      if (num_sleeping == 0) return;
      { const std::lock_guard lock(mutex); }  // a thread that is falling asleep holds it
      wake.notify_all();
    }

   private:
    template <class Condition>
    void sleep(Condition holds) {
      std::unique_lock lock(mutex);
      num_sleeping++;
      wake.wait(lock, holds);
      num_sleeping--;
    }

    std::atomic<int> num_sleeping{0};
    std::mutex mutex;
    std::condition_variable wake;
  };

  struct Range {
    int begin = 0, end = 0;
  };

  void work(int number) {
    for (;;) {
      has_work.wait([&] { return unclaimed > 0 && number < size; });
      run_tasks();
    }
  }

  // Claims consecutive tasks: many at first, and fewer toward the end, so threads finish together.
  Range claim() {
    for (int left = unclaimed; left > 0;) {
      const int count = std::max(left / (4 * size), 1);
      if (unclaimed.compare_exchange_weak(left, left - count))
        return {num_tasks - left, num_tasks - left + count};
    }
    return {};
  }

  void run_tasks() {
    int num_finished = 0;
    for (Range range = claim(); range.begin < range.end; num_finished++) {
      const int index = range.begin++;
      // Near the end, a task that is claimed early would be kept from a thread that has none.
      if (range.begin == range.end && unclaimed >= size) range = claim();
      function(closure, index, range.begin < range.end ? range.begin : -1);
      if (range.begin == range.end) range = claim();
    }
    if (num_finished && (unfinished -= num_finished) == 0) is_done.notify();
  }

  std::mutex job_mutex;
  int num_started = 1;
  std::atomic<int> size{1};
  // The job. A thread reads it only while it holds a task, when the job cannot change.
  void (*function)(const void*, int, int);
  const void* closure;
  int num_tasks;
  alignas(64) std::atomic<int> unclaimed{0};
  alignas(64) std::atomic<int> unfinished{0};
  alignas(64) Signal has_work;
  Signal is_done;
};

inline ThreadPool& pool = *new ThreadPool;  // never destroyed, since its threads never end

// Calls `row_task(row)` for rows of `width` elements. Small jobs stay on the calling thread.
template <class RowTask>
void for_each_row(int64_t num_rows, int64_t width, const RowTask& row_task) {
  const int64_t rows_per_task = std::max<int64_t>(16384 / width, 1);
  pool.run((num_rows + rows_per_task - 1) / rows_per_task, [&](int task, int) {
    const int64_t end = std::min((task + 1) * rows_per_task, num_rows);
    for (int64_t row = task * rows_per_task; row < end; row++) row_task(row);
  });
}
