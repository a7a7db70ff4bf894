package crossckpt.oracle;

import ai.djl.nn.Block;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.lang.reflect.Method;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

import javax.tools.ToolProvider;

/** Compiles a Java source file, and calls static methods of the class that it is named after. */
final class SourceNetwork {

    private static final Pattern PACKAGE = Pattern.compile("^package\\s+([\\w.]+)\\s*;", Pattern.MULTILINE);
    private static final Map<Path, Class<?>> COMPILED = new HashMap<>();

    private SourceNetwork() {}

    static Object call(Path source, String name) throws IOException, ReflectiveOperationException {
        if (!COMPILED.containsKey(source)) {
            COMPILED.put(source, compile(source));
        }
        Method method = COMPILED.get(source).getDeclaredMethod(name);
        method.setAccessible(true);
        return method.invoke(null);
    }

    private static Class<?> compile(Path source) throws IOException, ReflectiveOperationException {
        // The launcher points the temporary folder at one that it deletes.
        Path classes = Files.createTempDirectory("classes");
        ByteArrayOutputStream log = new ByteArrayOutputStream();
        String[] options = {"-proc:none", "-encoding", "UTF-8", "-d", classes.toString(), source.toString()};
        if (ToolProvider.getSystemJavaCompiler().run(null, log, log, options) != 0) {
            throw new IllegalArgumentException(source + " does not compile:\n" + log.toString("UTF-8"));
        }
        Matcher declared = PACKAGE.matcher(new String(Files.readAllBytes(source), StandardCharsets.UTF_8));
        String name = (declared.find() ? declared.group(1) + "." : "")
                + source.getFileName().toString().replaceFirst("\\.java$", "");
        // Left open: the block loads its lambdas' classes later.
        ClassLoader loader = new URLClassLoader(new URL[] {classes.toUri().toURL()}, Block.class.getClassLoader());
        return loader.loadClass(name);
    }
}
