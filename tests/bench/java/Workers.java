/* SPDX-License-Identifier: MIT */
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Arrays;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;

/**
 * Threads that borrow and return as the processes of workers.h do, in a program that speaks as
 * peer_program.c describes. A JVM loads only one subclass, so the JIT inlines its methods.
 */
abstract class Workers<Slot> {
    /** Many short rounds, so that the JIT has seen the loop end and keeps its code when it does. */
    private static final int WARM_UP_ROUND_MS = 10;
    private static final long WARM_UP_NS = 1_500_000_000L;

    private volatile boolean started;
    private volatile boolean over;

    abstract void fill(int slots) throws Exception;

    abstract Slot borrow() throws Exception;

    abstract void giveBack(Slot slot);

    final void serve() throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        int[] workload =
            Arrays.stream(input.readLine().split(" ")).mapToInt(Integer::parseInt).toArray();
        int workers = workload[0];
        long holdNs = workload[2] * 1000L;
        int roundMs = workload[3];

        fill(workload[1]);
        for (long start = System.nanoTime(); System.nanoTime() - start < WARM_UP_NS; )
            runRound(workers, holdNs, WARM_UP_ROUND_MS);
        System.out.println();
        while (input.readLine() != null)
            System.out.println(runRound(workers, holdNs, roundMs));
    }

    private String runRound(int workers, long holdNs, int roundMs) throws InterruptedException {
        CountDownLatch ready = new CountDownLatch(workers);
        Thread[] threads = new Thread[workers];
        long[][] tallies = new long[workers][];

        over = false;
        started = false;
        for (int i = 0; i < workers; i++) {
            int worker = i;
            threads[i] = new Thread(() -> {
                ready.countDown();
                while (!started)
                    LockSupport.park();
                try {
                    tallies[worker] = holdNs == 0 ? cycle() : cycleWithHold(holdNs);
                } catch (Exception failure) {
                    failure.printStackTrace();
                    System.exit(1);
                }
            });
            threads[i].start();
        }
        ready.await();

        long start = System.nanoTime();
        started = true;
        // Not a latch, whose waiters wake each other one by one, each behind the busy ones.
        for (Thread thread : threads)
            LockSupport.unpark(thread);
        Thread.sleep(roundMs);
        over = true;

        StringBuilder answer = new StringBuilder().append(System.nanoTime() - start);
        for (int i = 0; i < workers; i++) {
            threads[i].join();
            answer.append(' ').append(tallies[i][0]).append(' ').append(tallies[i][1]);
        }
        return answer.toString();
    }

    private long[] cycle() throws Exception {
        long cycles = 0;

        for (; !over; cycles++)
            giveBack(borrow());
        return new long[] {cycles, 0};
    }

    private long[] cycleWithHold(long holdNs) throws Exception {
        long cycles = 0;
        long worstWaitNs = 0;

        for (; !over; cycles++) {
            long asked = System.nanoTime();
            Slot slot = borrow();

            worstWaitNs = Math.max(worstWaitNs, System.nanoTime() - asked);
            sleep(holdNs);
            giveBack(slot);
        }
        return new long[] {cycles, worstWaitNs};
    }

    /** Thread.sleep rounds up to milliseconds, and one park may end early on a leftover permit. */
    private static void sleep(long durationNs) {
        long deadline = System.nanoTime() + durationNs;

        for (long left = durationNs; left > 0; left = deadline - System.nanoTime())
            LockSupport.parkNanos(left);
    }
}
